use std::fs;
use std::path::Path;

use serde_json::json;
use tensorferry_hub::Folder;
use tensorferry_hub::store::{ErrorKind, Limits};

use crate::server::{Answer, COMMIT, ETAG, Server, ordinary};
use crate::{open, read_all, repo};

fn put(cache: &Path, path: &str, content: &str) {
    let path = cache.join("models--org--name").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[test]
fn lists_and_opens_files_at_one_commit() {
    let server = Server::plain(b"{}");
    let hub = server.hub();
    let repo = repo(&hub).unwrap();
    assert_eq!(repo.list("").unwrap(), ["config.json", "model.bin"]);
    assert_eq!(repo.list("sub").unwrap(), ["a é#.json"]);
    assert!(repo.list("su").unwrap().is_empty());
    assert!(repo.open("sub").unwrap().is_none() && repo.open("absent").unwrap().is_none());
    assert!(repo.open("../x").is_err());
    assert_eq!(hub.repo(&"hf://org/name@main/sub".parse().unwrap()).unwrap().commit(), COMMIT);
    assert_eq!(server.requests().len(), 2);

    let file = repo.open("sub/a é#.json").unwrap().unwrap();
    assert_eq!(file.name(), "hf://org/name/sub/a é#.json");
    assert_eq!(file.read_text(&Limits::default()).unwrap(), "{}");
    assert_eq!(
        server.requests()[3].path,
        format!("/org/name/resolve/{COMMIT}/sub/a%20%C3%A9%23.json")
    );
    assert_eq!(file.read_at(1, &mut [0; 2]).unwrap_err().kind(), ErrorKind::Truncated);
}

#[test]
fn a_revision_is_one_segment_and_an_empty_file_is_empty() {
    let server = Server::plain(b"");
    server.hub().repo(&"hf://org/name@refs/pr/1".parse().unwrap()).unwrap();
    assert_eq!(server.requests()[0].path, "/api/models/org/name/revision/refs%2Fpr%2F1");
    assert_eq!(read_all(&server.hub()).unwrap(), b"");
}

#[test]
fn cached_files_are_not_downloaded() {
    for path in [format!("snapshots/{COMMIT}/model.bin"), format!("blobs/{ETAG}")] {
        let (server, cache) = (Server::plain(b"remote"), tempfile::tempdir().unwrap());
        put(cache.path(), &path, "cached");
        let hub = server.hub().with_cache(cache.path());
        assert!(open(&hub).unwrap().as_file().is_some());
        assert_eq!((read_all(&hub).unwrap(), server.ranges()), (b"cached".to_vec(), vec![]));
    }
}

#[test]
fn another_commits_file_or_a_short_blob_is_not_used() {
    let (server, cache) = (Server::plain(b"remote"), tempfile::tempdir().unwrap());
    put(cache.path(), "refs/main", ETAG);
    put(cache.path(), &format!("snapshots/{ETAG}/model.bin"), "cached");
    put(cache.path(), &format!("blobs/{ETAG}"), "rem");
    assert_eq!(read_all(&server.hub().with_cache(cache.path())).unwrap(), b"remote");
}

#[test]
fn offline_makes_no_request() {
    let (server, cache) = (Server::plain(b"remote"), tempfile::tempdir().unwrap());
    let hub = server.hub().with_cache(cache.path()).with_offline(true);
    put(cache.path(), "refs/main", COMMIT);
    assert!(repo(&hub).unwrap_err().to_string().contains("HF_HUB_OFFLINE"));

    put(cache.path(), &format!("snapshots/{COMMIT}/model.bin"), "cached");
    put(cache.path(), &format!("snapshots/{COMMIT}/sub/x"), "");
    assert_eq!(read_all(&hub).unwrap(), b"cached");
    let pinned = hub.repo(&format!("hf://org/name@{COMMIT}").parse().unwrap()).unwrap();
    assert_eq!(pinned.list("").unwrap(), ["model.bin"]);
    assert!(pinned.open("sub").unwrap().is_none());
    assert!(server.requests().is_empty());
}

#[test]
fn offline_a_part_of_a_model_does_not_pass_for_the_whole() {
    let (server, cache) = (Server::plain(b""), tempfile::tempdir().unwrap());
    let open = || repo(&server.hub().with_cache(cache.path()).with_offline(true)).unwrap();
    put(cache.path(), "refs/main", COMMIT);
    put(cache.path(), &format!("snapshots/{COMMIT}/model.bin"), "");
    assert_eq!(open().incompleteness("").unwrap().code(), "hub-cache-unlisted");

    let files = r#"{"model.bin": {}, "config.json": {}, ".gitattributes": {}}"#;
    let tree = format!(r#"{{"format_version": 1, "files": {files}}}"#);
    put(cache.path(), &format!("trees/{COMMIT}.json"), &tree);
    let notice = open().incompleteness("").unwrap();
    assert_eq!(notice.code(), "hub-cache-incomplete");
    assert!(notice.message.ends_with("1 file of the repository: config.json"), "{notice}");
    assert_eq!(open().list("").unwrap(), [".gitattributes", "config.json", "model.bin"]);
    assert!(open().open("config.json").unwrap_err().message().contains("the cache lacks it"));
    assert!(open().open("vocab.txt").unwrap().is_none());

    put(cache.path(), &format!("snapshots/{COMMIT}/config.json"), "");
    assert!(open().incompleteness("").is_none());
}

/// A Hub whose description names one file, and whose tree `pages` gives by their number.
fn with_tree(pages: impl Fn(usize) -> Answer + Send + Sync + 'static) -> Server {
    Server::new(move |request, _| match request.path.split_once("page=") {
        Some((_, number)) => pages(number.parse().unwrap()),
        None if request.path.ends_with(&format!("/tree/{COMMIT}?recursive=true")) => pages(0),
        None => Answer::json(&json!({"sha": COMMIT, "siblings": [{"rfilename": "described"}]})),
    })
}

fn page(number: usize) -> Answer {
    let file = json!({"type": "file", "path": number.to_string()});
    Answer::json(&json!([file, {"type": "directory", "path": "folder"}]))
}

fn linked(number: usize) -> Answer {
    page(number).with("link", format!("<?page={}>; rel=\"next\"", number + 1))
}

#[test]
fn a_listing_is_followed_through_all_its_pages_or_fails() {
    let list = |server: Server| repo(&server.hub())?.list("");
    let three = with_tree(|number| if number < 2 { linked(number) } else { page(number) });
    assert_eq!(list(three).unwrap(), ["0", "1", "2"]);
    assert_eq!(list(with_tree(|_| Answer::new(404))).unwrap(), ["described"]);
    for broken in [404, 200] {
        assert!(
            list(with_tree(move |n| if n < 1 { linked(n) } else { Answer::new(broken) })).is_err()
        );
    }
    assert_eq!(list(with_tree(linked)).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn the_servers_own_words_are_in_the_error() {
    let error = |answer: fn() -> Answer| {
        repo(&Server::new(move |_, _| answer()).hub()).unwrap_err().to_string()
    };
    let said = error(|| Answer::new(403).with("x-error-message", "Désactivé."));
    assert!(said.contains("(403 Forbidden); the server says: Désactivé."), "{said}");
    let said = error(|| Answer { status: 503, ..Answer::json(&json!({"error": "Back at ten"})) });
    assert!(said.contains("the server says: Back at ten"), "{said}");
    let said = error(|| {
        Answer::new(401).with("x-error-message", "Invalid credentials in Authorization header")
    });
    assert!(said.contains("the token is not valid"), "{said}");
}

#[test]
fn a_refusal_is_plain_and_is_not_retried() {
    let cases = [
        (401, "GatedRepo", "the model is gated"),
        (403, "GatedRepo", "accept its terms"),
        (401, "", "not found on the Hub, or is private"),
        (404, "RepoNotFound", "check the spelling"),
        (404, "RevisionNotFound", "no such revision"),
        (403, "", "denies access"),
        (200, "", "does not describe a model"),
    ];
    for (status, code, expected) in cases {
        let server = Server::new(move |_, _| Answer::new(status).with("x-error-code", code));
        let error = repo(&server.hub()).unwrap_err().to_string();
        assert!(error.starts_with("hf://org/name: ") && error.contains(expected), "{error}");
        assert_eq!(server.requests().len(), 1);
    }
}

#[test]
fn a_gated_model_is_listed_but_read_only_with_the_token() {
    let server = Server::new(|request, _| {
        let allowed =
            request.headers.get("authorization").is_some_and(|value| value == "Bearer secret");
        if allowed || request.path.starts_with("/api/") {
            return ordinary(request, b"weights");
        }
        Answer::new(401).with("x-error-code", "GatedRepo")
    });
    let error = read_all(&server.hub()).unwrap_err().to_string();
    assert!(
        error.starts_with("hf://org/name/model.bin: the model is gated")
            && error.contains("HF_TOKEN")
    );
    let hub = server.hub().with_token("secret");
    assert_eq!(read_all(&hub).unwrap(), b"weights");
    assert!(!format!("{hub:?}").contains("secret"));
    assert!(
        !format!("{:?}", read_all(&server.hub().with_token("sec\nret")).unwrap_err())
            .contains("sec")
    );
}

#[test]
fn a_commit_that_is_no_hash_never_becomes_a_path() {
    let body = br#"{"sha": "../..", "siblings": []}"#;
    let server = Server::new(|_, _| Answer { body: body.to_vec(), ..Answer::new(200) });
    assert_eq!(repo(&server.hub()).unwrap_err().kind(), ErrorKind::Malformed);
}
