//! Name servers from an HTTP endpoint on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::*;

/// Serves these responses in turn, each a status with any headers, and a body. Gives its URL.
fn endpoint(responses: Vec<(String, String)>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/nsaddr?token=hush", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, body) in responses {
            let mut socket = listener.accept().unwrap().0;
            let lines = BufReader::new(&socket).lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            assert_eq!(head[0], "GET /nsaddr?token=hush HTTP/1.1");
            let _ =
                write!(socket, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    });
    url
}

fn ok(body: impl ToString) -> (String, String) {
    ("200 OK".into(), body.to_string())
}

/// The request to the endpoint runs in real time, so its limit is generous.
async fn discover(cluster: &Cluster, url: &str) -> Result<Client, Error> {
    let settings = ClientBuilder::from_discovery_url(url).request_timeout(secs(60));
    settings.transport(cluster.transport()).connect().await
}

#[tokio::test(start_paused = true)]
async fn the_list_is_read_every_two_minutes_and_outlives_trouble_at_the_endpoint() {
    let cluster = kit().name_servers(2).start().await.unwrap();
    let [a, b] = &cluster.name_servers()[..] else { unreachable!() };
    let first = ok(format!("\u{feff}{}\r\nnot read", a.address()));
    let url = endpoint(vec![first, ("503 Down".into(), "".into()), ok(""), ok(b.address())]);
    let client = discover(&cluster, &url).await.unwrap();
    for expected in [[1, 0], [1, 0], [1, 0], [1, 0], [1, 0], [0, 1], [0, 1], [0, 1]] {
        sleep(secs(61)).await;
        client.fetch_route(TOPIC).await.unwrap();
        settle().await;
        assert_eq!([a.connections(), b.connections()], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_endpoint_is_named_without_its_query() {
    let cluster = kit().start().await.unwrap();
    let redirect = format!("302 Found\r\nLocation: {}", endpoint(vec![ok(cluster.name_server())]));
    for (response, cause) in [
        (("404 Not Found".into(), cluster.name_server().into()), "404"),
        ((redirect, String::new()), "302"),
        (ok("<html>"), "not host:port"),
        (ok("\n"), "at least one"),
        (ok(" ".repeat(100_000)), "limit"),
    ] {
        let error = discover(&cluster, &endpoint(vec![response])).await.unwrap_err();
        assert_error(&error, ErrorKind::NameServerUnreachable, &["discovery at 127.0.0.1", cause]);
        assert!(!error.to_string().contains("hush"), "{error}");
    }
    for url in ["", "no URL", "ftp://127.0.0.1/"] {
        let error = ClientBuilder::from_discovery_url(url).connect_lazy().unwrap_err();
        assert_error(&error, ErrorKind::Invalid, &["discovery URL"]);
    }
}
