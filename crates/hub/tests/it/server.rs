//! A small Hub on loopback, whose answers a test can bend.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tensorferry_hub::Hub;

pub(crate) const COMMIT: &str = "1111111111111111111111111111111111111111";
pub(crate) const ETAG: &str = "2222222222222222222222222222222222222222";

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: HashMap<String, String>,
}

impl Request {
    pub(crate) fn range(&self) -> Option<Range<usize>> {
        let (first, last) = self.headers.get("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().unwrap()..last.parse::<usize>().unwrap() + 1)
    }
}

#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HashMap<&'static str, String>,
    pub(crate) body: Vec<u8>,
    /// Hang up after this many bytes of the body.
    pub(crate) cut: Option<usize>,
}

impl Answer {
    pub(crate) fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

/// What the Hub would answer for `org/name`, each of whose files holds `content`.
pub(crate) fn ordinary(request: &Request, content: &[u8]) -> Answer {
    if request.path.starts_with("/api/models/org/name/revision/") {
        let files = ["model.bin", "sub/a é#.json", "sub/deep/x", "config.json"];
        let siblings = files.map(|name| serde_json::json!({ "rfilename": name }));
        let body =
            serde_json::json!({ "sha": COMMIT, "siblings": siblings }).to_string().into_bytes();
        return Answer { body, ..Answer::new(200) };
    }
    let answer = match request.range() {
        Some(range) => Answer { body: content[range.clone()].to_vec(), ..Answer::new(206) }.with(
            "content-range",
            format!("bytes {}-{}/{}", range.start, range.end - 1, content.len()),
        ),
        None => Answer { body: content.to_vec(), ..Answer::new(200) },
    };
    answer.with("etag", format!("\"{ETAG}\"")).with("x-repo-commit", COMMIT)
}

pub(crate) struct Server {
    pub(crate) url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// `answer` is also told how many range requests came before.
    pub(crate) fn new(answer: impl Fn(&Request, usize) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let log = server.log.clone();
        let answer = Arc::new(move |request: &Request| {
            let mut log = log.lock().unwrap();
            let earlier = log.iter().filter_map(Request::range).count();
            log.push(request.clone());
            drop(log);
            answer(request, earlier)
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || serve(&stream, &*answer));
            }
        });
        server
    }

    /// A server whose answers to range requests pass through `bend`.
    pub(crate) fn bending(
        content: &[u8],
        bend: impl Fn(Answer, usize) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let content = content.to_vec();
        Self::new(move |request, earlier| {
            let answer = ordinary(request, &content);
            if request.range().is_some() { bend(answer, earlier) } else { answer }
        })
    }

    pub(crate) fn plain(content: &[u8]) -> Self {
        Self::bending(content, |answer, _| answer)
    }

    pub(crate) fn hub(&self) -> Hub {
        Hub::new().with_endpoint(&self.url).with_backoff(Duration::from_millis(1))
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn ranges(&self) -> Vec<Range<usize>> {
        self.requests().iter().filter_map(Request::range).collect()
    }
}

fn serve(mut stream: &TcpStream, answer: &dyn Fn(&Request) -> Answer) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    loop {
        let first = lines.next()?;
        let mut words = first.split(' ').map(str::to_owned);
        let pair = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        };
        let headers = lines.by_ref().map_while(pair).collect();
        let request = Request { method: words.next()?, path: words.next()?, headers };

        let Answer { status, headers, body, cut } = answer(&request);
        let headers: String =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n", body.len());
        stream.write_all(head.as_bytes()).ok()?;
        if request.method != "HEAD" {
            let len = cut.map_or(body.len(), |cut| cut.min(body.len()));
            stream.write_all(&body[..len]).ok().filter(|()| len == body.len())?;
        }
    }
}
