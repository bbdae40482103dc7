//! What hosted registries have and Debian's lacks: bearer tokens, and the referrers API.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

/// `tester:not-a-secret`.
const LOGIN: &str = "authorization: Basic dGVzdGVyOm5vdC1hLXNlY3JldA==";
const TOKEN: &str = "authorization: Bearer issued";

/// Stands before a registry. It serves referrers from the fallback tag, and hides that tag.
pub(super) fn before(registry: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || serve(client, registry));
        }
    });
    address
}

fn serve(mut client: TcpStream, registry: SocketAddr) -> io::Result<()> {
    let mut request = BufReader::new(client.try_clone()?);
    let head: Vec<_> = request
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some((first, headers)) = head.split_first() else {
        return Ok(());
    };
    let has = |header: &str| headers.iter().any(|line| line == header);
    let (status, body) = match first.starts_with("GET /token?") {
        true if has(LOGIN) => (200, r#"{"token": "issued"}"#),
        _ if !has(TOKEN) => (401, ""),
        _ if first.contains("/manifests/sha256-") => (404, ""),
        _ => {
            let mut server = TcpStream::connect(registry)?;
            let first = first.replace("/referrers/sha256:", "/manifests/sha256-");
            write!(
                server,
                "{first}\r\nconnection: close\r\n{}\r\n\r\n",
                headers.join("\r\n")
            )?;
            let mut upload = server.try_clone()?;
            thread::spawn(move || io::copy(&mut request, &mut upload));
            io::copy(&mut server, &mut client)?;
            return client.shutdown(Shutdown::Both);
        }
    };
    let challenge = format!(
        "www-authenticate: Bearer realm=\"http://{}/token\"",
        client.local_addr()?
    );
    let length = body.len();
    write!(
        client,
        "HTTP/1.1 {status} -\r\nconnection: close\r\n{challenge}\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}
