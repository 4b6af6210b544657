//! As much of HTTP as a scrape needs. No client can hold it up for long, or make it grow.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

/// A connection is closed once so many newer ones have come.
const MOST_CLIENTS: usize = 16;
const MAX_REQUEST: usize = 8 << 10;
const TIME_ALLOWED: Duration = Duration::from_secs(5);

pub fn start(
    listener: TcpListener,
    page: impl Fn() -> Arc<str> + Send + Sync + 'static,
) -> io::Result<()> {
    let (page, mut clients) = (Arc::new(page), VecDeque::new());
    let mut take = move |client: TcpStream| {
        let oldest = (clients.len() == MOST_CLIENTS).then(|| clients.pop_front()).flatten();
        oldest
            .and_then(|weak: Weak<TcpStream>| weak.upgrade())
            .map(|stream| stream.shutdown(Shutdown::Both));
        let (client, page) = (Arc::new(client), page.clone());
        clients.push_back(Arc::downgrade(&client));
        // What goes wrong with one client is that client's concern.
        Builder::new().spawn(move || serve(&client, &*page))
    };
    let accept = move || {
        for client in listener.incoming() {
            if client.and_then(&mut take).is_err() {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    };
    Builder::new().name("metrics".into()).spawn(accept).map(drop)
}

fn serve(mut client: &TcpStream, page: impl Fn() -> Arc<str>) -> io::Result<()> {
    let deadline = Instant::now() + TIME_ALLOWED;
    let left =
        || deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut).map(Some);
    let (mut bytes, mut length) = ([0; MAX_REQUEST], 0);
    let (status, body, has_body): (_, Arc<str>, _) = loop {
        client.set_read_timeout(left()?)?;
        let added = client.read(&mut bytes[length..])?;
        length += added;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) if added > 0 && length < MAX_REQUEST => continue,
            Ok(httparse::Status::Complete(_)) => {}
            _ => {
                break (
                    "400 Bad Request",
                    "That is no HTTP request of at most 8 KiB.\n".into(),
                    true,
                );
            }
        }
        let has_body = request.method != Some("HEAD");
        break match (request.method, request.path.and_then(|path| path.split('?').next())) {
            (Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", page(), has_body),
            (Some("GET" | "HEAD"), _) => {
                ("404 Not Found", "The metrics are at /metrics.\n".into(), has_body)
            }
            _ => ("405 Method Not Allowed", "Use GET.\n".into(), has_body),
        };
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let response = [head.as_str(), if has_body { &*body } else { "" }].concat();
    let mut rest = response.as_bytes();
    while !rest.is_empty() {
        client.set_write_timeout(left()?)?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}
