//! A small Hub on loopback, whose answers a test can bend. The binary's tests use it too.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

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
    /// State no length, and end the body by hanging up.
    pub(crate) is_unmeasured: bool,
}

impl Answer {
    pub(crate) fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub(crate) fn json(value: &serde_json::Value) -> Self {
        Self { body: value.to_string().into_bytes(), ..Self::new(200) }
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

/// What the Hub would answer for `org/name`, each of whose files holds `content`.
pub(crate) fn ordinary(request: &Request, content: &[u8]) -> Answer {
    if request.path.starts_with("/api/models/org/name/") {
        return listing(request, ["model.bin", "sub/a é#.json", "sub/deep/x", "config.json"]);
    }
    file(request, content).with("etag", format!("\"{ETAG}\""))
}

/// What the Hub would answer for a model of these files, each tagged with its SHA-256.
pub(crate) fn model(files: &[(String, Vec<u8>)]) -> impl Fn(&Request) -> Answer + use<> {
    let tagged = |(name, content): &(String, Vec<u8>)| {
        let digest = ring::digest::digest(&ring::digest::SHA256, content);
        let tag: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        (name.clone(), (content.clone(), tag))
    };
    let files: HashMap<_, _> = files.iter().map(tagged).collect();
    move |request| match request.path.split_once(&format!("/resolve/{COMMIT}/")) {
        Some((_, name)) => file(request, &files[name].0).with("x-linked-etag", &files[name].1),
        None => listing(request, files.keys().map(String::as_str)),
    }
}

fn listing<'a>(request: &Request, files: impl IntoIterator<Item = &'a str>) -> Answer {
    if request.path.contains("/revision/") {
        return Answer::json(&serde_json::json!({ "sha": COMMIT }));
    }
    let entry = |name| serde_json::json!({ "type": "file", "path": name });
    Answer::json(&files.into_iter().map(entry).collect())
}

fn file(request: &Request, content: &[u8]) -> Answer {
    let answer = match request.range() {
        Some(range) if range.end > content.len() => Answer::new(416),
        Some(range) => Answer { body: content[range.clone()].to_vec(), ..Answer::new(206) }.with(
            "content-range",
            format!("bytes {}-{}/{}", range.start, range.end - 1, content.len()),
        ),
        None => Answer { body: content.to_vec(), ..Answer::new(200) },
    };
    answer.with("x-repo-commit", COMMIT)
}

/// Holds back the first requests until enough have come, which shows that they run side by side.
#[derive(Default)]
pub(crate) struct Gate(Mutex<usize>, Condvar);

impl Gate {
    /// Gives `answer` once `count` threads have come, or a refusal if they never do.
    pub(crate) fn pass(&self, count: usize, answer: Answer) -> Answer {
        let mut arrived = self.0.lock().unwrap();
        *arrived += 1;
        self.1.notify_all();
        let patience = Duration::from_secs(60);
        let (arrived, _) = self.1.wait_timeout_while(arrived, patience, |n| *n < count).unwrap();
        if *arrived < count { Answer::new(400).with("x-error-message", "alone") } else { answer }
    }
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

        let Answer { status, headers, body, cut, is_unmeasured } = answer(&request);
        let headers: String =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let framing = if is_unmeasured {
            "connection: close".to_owned()
        } else {
            format!("content-length: {}", body.len())
        };
        let head = format!("HTTP/1.1 {status} X\r\n{headers}{framing}\r\n\r\n");
        stream.write_all(head.as_bytes()).ok()?;
        if request.method != "HEAD" {
            let len = cut.map_or(body.len(), |cut| cut.min(body.len()));
            stream.write_all(&body[..len]).ok().filter(|()| len == body.len())?;
        }
        if is_unmeasured {
            return None;
        }
    }
}
