//! The proxy variables, which only a process of its own can be given.
//!
//! The Hub has a reserved name that never resolves, so that only a proxy can answer for it.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::server::{Server, ordinary};
use crate::{Run, Workspace};

/// A proxy on loopback that leads to one server, whatever it is asked for.
struct Proxy {
    address: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap().to_string(), asked: Arc::default() };
        let (asked, server) = (proxy.asked.clone(), server.url.replace("http://", ""));
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let mut asked = asked.lock().unwrap();
                asked.push(greet(&mut client).unwrap());
                // The server speaks no TLS, so there the client is left to find the line dead.
                if asked.last().unwrap().ends_with(":80") {
                    let server = TcpStream::connect(&server).unwrap();
                    pipe(&client, &server);
                    pipe(&server, &client);
                }
            }
        });
        proxy
    }

    /// The last host and port that it was asked for, after the protocol.
    fn asked(&self) -> Option<String> {
        self.asked.lock().unwrap().last().cloned()
    }
}

fn pipe(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    std::thread::spawn(move || io::copy(&mut from, &mut to));
}

fn take(client: &mut TcpStream, len: u8) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len.into()];
    client.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Grants a `CONNECT`, or a SOCKS 5 request for a host by name (RFC 1928).
fn greet(client: &mut TcpStream) -> io::Result<String> {
    let mut request = take(client, 2)?;
    if let [5, methods] = request[..] {
        take(client, methods)?;
        client.write_all(&[5, 0])?;
        let [5, 1, 0, 3, len] = take(client, 5)?[..] else { panic!("it does not give a name") };
        let (host, port) = (String::from_utf8(take(client, len)?).unwrap(), take(client, 2)?);
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        return Ok(format!("socks {host}:{}", u16::from_be_bytes([port[0], port[1]])));
    }
    while !request.ends_with(b"\r\n\r\n") {
        request.extend(take(client, 1)?);
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    Ok(format!("connect {}", String::from_utf8_lossy(&request).split(' ').nth(1).unwrap()))
}

/// A Hub whose every file is a checkpoint without tensors.
fn hub() -> Server {
    Server::new(|request, _| ordinary(request, b"\x02\0\0\0\0\0\0\0{}"))
}

fn inspect(endpoint: &str, variables: &[(&str, &str)]) -> Run {
    let workspace = Workspace::new();
    let mut command = workspace.command("inspect hf://org/name/model.bin");
    command.env_clear().env("HF_HOME", workspace.path("home")).env("HF_ENDPOINT", endpoint);
    command.envs(variables.iter().copied()).output().unwrap().into()
}

#[test]
fn a_model_is_read_through_an_http_or_a_socks_proxy() {
    let cases = [
        ("HTTP_PROXY", "http://", "connect"),
        ("all_proxy", "", "connect"),
        ("all_proxy", "socks5://", "socks"),
        ("ALL_PROXY", "socks5h://", "socks"),
    ];
    for (variable, scheme, protocol) in cases {
        let proxy = Proxy::to(&hub());
        let url = format!("{scheme}{}", proxy.address);
        let run = inspect("http://hub.invalid", &[(variable, &url), ("no_proxy", "b.invalid")]);
        assert_eq!(run.status, Some(0), "{}", run.err);
        assert_eq!(proxy.asked(), Some(format!("{protocol} hub.invalid:80")));
    }
}

#[test]
fn https_goes_by_its_own_variable() {
    let (plain, secure) = (Proxy::to(&hub()), Proxy::to(&hub()));
    let variables = [("http_proxy", &*plain.address), ("https_proxy", &*secure.address)];
    let run = inspect("https://hub.invalid", &variables);
    assert!(run.err.contains("hub.invalid through the proxy 127.0.0.1"), "{}", run.err);
    assert_eq!((plain.asked(), secure.asked()), (None, Some("connect hub.invalid:443".into())));
}

#[test]
fn a_hub_on_loopback_is_reached_directly() {
    let hub = hub();
    let proxy = Proxy::to(&hub);
    assert_eq!(inspect(&hub.url, &[("all_proxy", &proxy.address)]).status, Some(0));
    assert_eq!(proxy.asked(), None);
}
