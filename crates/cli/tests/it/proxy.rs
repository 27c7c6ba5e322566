//! The proxy variables, which only a process of its own can be given.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};

use crate::Workspace;

/// A server on loopback that is both a proxy and a Hub without models. It reports each request's first line.
fn server() -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (sender, lines)) = (listener.local_addr().unwrap().to_string(), channel());
    let serve = move |mut stream: &TcpStream| {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        while let Some(first) = lines.next() {
            lines.by_ref().take_while(|header| !header.is_empty()).for_each(drop);
            let answer =
                if first.starts_with("CONNECT") { "200 OK" } else { "404 X\r\ncontent-length: 0" };
            sender.send(first).unwrap();
            write!(stream, "HTTP/1.1 {answer}\r\n\r\n").unwrap();
        }
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(&stream)));
    (address, lines)
}

#[test]
fn requests_go_through_the_proxy_unless_the_hub_is_on_loopback() {
    for through_proxy in [true, false] {
        let (workspace, (hub, to_hub), (proxy, to_proxy)) = (Workspace::new(), server(), server());
        // A reserved name that never resolves, so that only the proxy can answer for it.
        let hub = if through_proxy { "hub.invalid" } else { &hub };
        let mut command = workspace.command("inspect hf://org/name");
        command.env_clear().env("HF_HOME", workspace.path("home")).envs([
            ("HF_ENDPOINT", format!("http://{hub}")),
            ("HTTP_PROXY", format!("http://{proxy}")),
        ]);
        assert_eq!(command.output().unwrap().status.code(), Some(2));
        let (used, unused) = if through_proxy { (to_proxy, to_hub) } else { (to_hub, to_proxy) };
        assert!(used.try_iter().any(|line| line.contains("/api/models/org/name")));
        assert_eq!(unused.try_iter().count(), 0);
    }
}
