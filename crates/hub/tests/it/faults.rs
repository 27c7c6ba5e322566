use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tensorferry_hub::store::ErrorKind;

use crate::server::{Answer, COMMIT, ETAG, Request, Server, ordinary};
use crate::{content, listened, open, read_all, repo};

#[test]
fn a_download_resumes_where_it_broke_off_however_often() {
    let content = content(1_000_000);
    let server = Server::bending(&content, |answer, _| Answer { cut: Some(50_000), ..answer });
    assert!(read_all(&server.hub()).unwrap() == content);
    assert!(server.ranges().into_iter().eq((0..20).map(|n| n * 50_000..1_000_000)));
}

#[test]
fn passing_faults_are_retried() {
    let content = content(5000);
    let server = Server::bending(&content, |answer, earlier| match earlier {
        0 => Answer::new(500),
        1 => Answer::new(429).with("retry-after", 0),
        2 => Answer::new(429).with("ratelimit", "\"resolvers\";r=0;t=0"),
        3 => Answer { cut: Some(0), ..answer },
        4 => Answer::new(503),
        _ => answer,
    });
    assert_eq!(read_all(&server.hub()).unwrap(), content);
}

#[test]
fn a_broken_listing_is_fetched_again() {
    let first = AtomicBool::new(true);
    let server = Server::new(move |request, _| Answer {
        cut: first.swap(false, SeqCst).then_some(10),
        ..ordinary(request, b"")
    });
    assert_eq!(repo(&server.hub()).unwrap().commit(), COMMIT);
}

#[test]
fn a_lasting_fault_is_an_error_and_a_later_read_tries_again() {
    let server = Server::bending(
        b"data",
        |answer, earlier| if earlier <= 80 { Answer::new(502) } else { answer },
    );
    let hub = server.hub();
    let error = read_all(&hub).unwrap_err().to_string();
    assert!(error.starts_with("hf://org/name/model.bin: the server answered 502"), "{error}");
    assert_eq!(read_all(&hub).unwrap(), b"data");
}

#[test]
fn an_outage_is_waited_out_with_a_notice_while_it_lasts() {
    let is_over = Arc::new(AtomicBool::new(false));
    let seen = is_over.clone();
    let server = Server::bending(b"data", move |answer, earlier| {
        if earlier > 40 && seen.load(SeqCst) { answer } else { Answer { cut: Some(0), ..answer } }
    });
    // Only the notice ends the outage.
    let hub = server.hub().on_notice(move |_| is_over.store(true, SeqCst));
    assert_eq!(read_all(&hub).unwrap(), b"data");

    let server =
        Server::bending(b"data", |answer, n| if n < 20 { Answer::new(503) } else { answer });
    let (hub, notices) = listened(server.hub());
    read_all(&hub).unwrap();
    assert_eq!(
        notices(),
        [
            "hub-outage: the server answered 503 Service Unavailable; trying again for up to 10 \
             minutes",
            "hub-restored: the Hub answers again"
        ]
    );
}

#[test]
fn a_hub_that_has_never_worked_is_soon_given_up() {
    let server = Server::new(|_, _| Answer::new(503));
    assert!(repo(&server.hub()).is_err());
    assert_eq!(server.requests().len(), 7);
}

#[test]
fn a_silent_server_does_not_delay_a_cancellation() {
    let stages: [fn(&Request, usize) -> bool; 4] = [
        |_, _| true,
        |request, _| request.method == "HEAD",
        |request, _| request.range().is_some(),
        // By now the server is known to ignore ranges.
        |_, earlier| earlier > 0,
    ];
    for is_silent in stages {
        let cancel = Arc::new(AtomicBool::new(false));
        let (flag, has_answered) = (cancel.clone(), Arc::new(AtomicBool::new(false)));
        let late = has_answered.clone();
        let server = Server::new(move |request, earlier| {
            if is_silent(request, earlier) {
                flag.store(true, SeqCst);
                std::thread::sleep(std::time::Duration::from_secs(20));
                late.store(true, SeqCst);
            }
            ordinary(&Request { headers: Default::default(), ..request.clone() }, &[0; 100_000])
        });
        let hub = server.hub().cancel_on(cancel);
        let error = open(&hub).and_then(|source| source.read_at(9, &mut [0])).unwrap_err();
        assert_eq!((error.kind(), has_answered.load(SeqCst)), (ErrorKind::Cancelled, false));
    }
}

#[test]
fn a_rate_limits_wait_is_taken_from_the_limit_that_is_used_up() {
    let limits = r#""pages";r=9;t=7000, "api" ; r=0 ; t=0"#;
    let server = Server::bending(b"data", move |answer, earlier| match earlier {
        0 => Answer::new(429).with("ratelimit", limits).with("retry-after", 7000),
        _ => answer,
    });
    let (hub, notices) = listened(server.hub());
    assert_eq!(read_all(&hub).unwrap(), b"data");
    let notice =
        "hub-rate-limit: the server answered 429 Too Many Requests; waiting 0 s, as it asks";
    assert_eq!(notices(), [notice]);
}

#[test]
fn a_size_that_head_does_not_give_is_found_out() {
    for (honours_ranges, len) in [(true, 50_000), (false, 50_000), (false, 0)] {
        let content = content(len);
        let served = content.clone();
        let server = Server::new(move |request, _| {
            let mut request = request.clone();
            request.headers.retain(|_, _| honours_ranges);
            Answer { is_unmeasured: true, ..ordinary(&request, &served) }
        });
        assert!(read_all(&server.hub()).unwrap() == content);
    }
    // The length of a redirect is not the file's, and nor is a proxy's 0.
    for status in [302, 200] {
        let server = Server::new(move |request, _| match &*request.method {
            "HEAD" if status == 302 => Answer { body: b"Found".to_vec(), ..Answer::new(302) }
                .with("location", "/blob")
                .with("x-linked-etag", ETAG),
            "HEAD" => Answer::new(200),
            _ => ordinary(request, b"data"),
        });
        assert_eq!(read_all(&server.hub()).unwrap(), b"data");
    }
}

#[test]
fn a_requested_pause_is_kept_until_it_is_cancelled() {
    for (name, value) in [("retry-after", "300"), ("ratelimit", "\"api\";r=0;t=300")] {
        let server = Server::bending(b"data", move |_, _| Answer::new(429).with(name, value));
        let cancel = Arc::new(AtomicBool::new(false));
        let hub = server.hub().cancel_on(cancel.clone());
        std::thread::scope(|scope| {
            let reading = scope.spawn(|| read_all(&hub));
            while server.ranges().is_empty() {
                std::thread::yield_now();
            }
            // Long enough for every retry, were the pause ignored.
            std::thread::sleep(std::time::Duration::from_millis(200));
            cancel.store(true, SeqCst);
            assert_eq!(reading.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
        });
        assert_eq!(server.ranges().len(), 1);
    }
}

#[test]
fn a_pause_of_hours_is_an_error() {
    let server = Server::new(|_, _| Answer::new(429).with("retry-after", 7200));
    assert!(repo(&server.hub()).unwrap_err().to_string().contains("7200 seconds"));
}

#[test]
fn a_server_that_ignores_ranges_is_read_once_and_only_as_far_as_needed() {
    let content = content(4_000_000);
    let served = content.clone();
    let server = Server::bending(&content, move |_, earlier| Answer {
        body: served.clone(),
        cut: (earlier == 1).then_some(1_000_000),
        ..Answer::new(200)
    });
    let hub = server.hub();
    let (source, mut bytes) = (open(&hub).unwrap(), [0; 500]);
    for offset in [8, 3_999_500, 2_000_000, 100] {
        source.read_at(offset as u64, &mut bytes).unwrap();
        assert_eq!(bytes, content[offset..][..500]);
        assert!(offset != 8 || hub.transferred() < 300_000);
    }
    assert_eq!(server.ranges().len(), 3);
}

#[test]
fn a_server_may_send_less_of_a_range_than_was_asked() {
    let content = content(10_000);
    let served = content.clone();
    let server = Server::new(move |request, _| {
        let mut request = request.clone();
        if let Some(range) = request.range() {
            request
                .headers
                .insert("range".into(), format!("bytes={}-{}", range.start, range.start + 999));
        }
        ordinary(&request, &served)
    });
    assert_eq!(read_all(&server.hub()).unwrap(), content);
}

#[test]
fn other_bytes_than_were_asked_for_are_never_returned() {
    let cases = [
        ("etag", "\"another\"", "changed on the server"),
        ("content-range", "bytes 0-3/5", "changed on the server"),
        ("content-range", "bytes 1-3/4", "other bytes"),
        ("content-range", "bytes 0-1/4", "more bytes"),
        ("content-range", "nonsense", "other bytes"),
        ("content-encoding", "gzip", "compresses"),
    ];
    for (name, value, expected) in cases {
        let server = Server::bending(b"data", move |answer, _| answer.with(name, value));
        let error = read_all(&server.hub()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let server = Server::new(|request, _| ordinary(request, b"data").with("x-repo-commit", ETAG));
    assert!(read_all(&server.hub()).unwrap_err().message().contains("changed"));
}

/// A Hub that sends files to `storage`, with a new signature each time.
fn redirecting_to(storage: &Server, size: usize) -> Server {
    let (url, signature) = (storage.url.clone(), AtomicUsize::new(0));
    Server::new(move |request, _| match &request.path {
        path if path.starts_with("/api/") => ordinary(request, b""),
        path if path.starts_with("/org/") => Answer::new(307).with("location", "/renamed"),
        _ => Answer::new(302)
            .with("location", format!("{url}/blob?signature={}", signature.fetch_add(1, SeqCst)))
            .with("x-linked-size", size)
            .with("x-linked-etag", "\"content\""),
    })
}

#[test]
fn the_token_follows_a_redirect_only_on_the_endpoint() {
    let storage = Server::plain(b"data");
    let server = redirecting_to(&storage, 4);
    assert_eq!(read_all(&server.hub().with_token("secret")).unwrap(), b"data");
    let has_token =
        |request: &Request| request.headers.values().any(|value| value.contains("secret"));
    assert_eq!(server.requests().iter().map(has_token).collect::<Vec<_>>(), [true; 4]);
    assert_eq!(storage.requests().iter().map(has_token).collect::<Vec<_>>(), [false]);
}

#[test]
fn a_signed_url_is_reused_until_it_expires() {
    let content = content(4000);
    let storage = Server::bending(&content, |answer, earlier| match earlier {
        2 => Answer::new(403),
        _ => Answer { cut: Some(1000), ..answer },
    });
    assert_eq!(read_all(&redirecting_to(&storage, 4000).hub()).unwrap(), content);
    let signatures: String =
        storage.requests().iter().filter_map(|request| request.path.chars().last()).collect();
    assert_eq!(signatures, "00011");
}

#[test]
fn endless_redirects_and_a_bad_endpoint_are_errors() {
    let server = Server::new(|_, _| Answer::new(302).with("location", "/again"));
    assert!(repo(&server.hub()).unwrap_err().message().contains("without end"));
    assert!(
        repo(&server.hub().with_endpoint("no url"))
            .unwrap_err()
            .to_string()
            .contains("HF_ENDPOINT")
    );
}
