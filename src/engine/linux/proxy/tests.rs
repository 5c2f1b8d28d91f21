//! The proxy over real sockets, against listeners of the test's own.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::*;

const RESPONSE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello";

fn proxy(rule: Option<String>, upstream_port: Option<u16>) -> Arc<Proxy> {
    let mut env = Environment::for_test("/h".into(), "/w".into());
    let upstream = upstream_port.map(|port| format!("http://me:pw@127.0.0.1:{port}"));
    env.vars.extend(upstream.map(|url| ("ALL_PROXY".to_owned(), url)));
    Arc::new(Proxy::new(rule.iter().map(|rule| rule.parse().unwrap()).collect(), &env).unwrap())
}

/// A server that answers one request, and yields that request's head in lower case.
async fn server(response: &'static str) -> (u16, JoinHandle<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap().into());
        }
        stream.write_all(response.as_bytes()).await.unwrap();
        head.to_lowercase()
    };
    (port, tokio::spawn(serve))
}

async fn ask(proxy: &Arc<Proxy>, request: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let slot = Arc::new(Semaphore::new(1)).acquire_owned().await.unwrap();
    tokio::spawn(proxy.clone().serve(listener.accept().await.unwrap().0, slot));
    client.write_all(request.as_bytes()).await.unwrap();
    client.shutdown().await.unwrap();
    let mut reply = String::new();
    client.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
async fn a_loopback_service_is_refused_with_the_flag_that_admits_it() {
    let (port, served) = server(RESPONSE).await;
    let proxy = proxy(None, None);
    for request in [format!("CONNECT localhost:{port}"), format!("GET http://localhost:{port}/")] {
        let reply = ask(&proxy, &format!("{request} HTTP/1.1\r\n\r\n")).await;
        assert!(reply.starts_with("HTTP/1.1 403"), "{reply}");
        assert!(reply.ends_with(&format!("--allow localhost:{port}\n")), "{reply}");
    }
    assert_eq!(proxy.refused_hosts(), [format!("localhost:{port}")]);
    assert!(!served.is_finished());
}

#[tokio::test]
async fn a_forwarded_request_names_the_checked_host_and_no_proxy() {
    let (port, served) = server(RESPONSE).await;
    let request = format!(
        "GET http://localhost:{port}/a?b HTTP/1.1\r\nHost: other.example\r\nProxy-Authorization: x\r\n\r\n"
    );
    let reply = ask(&proxy(Some(format!("localhost:{port}")), None), &request).await;
    assert!(reply.ends_with("hello"), "{reply}");
    assert_eq!(
        served.await.unwrap(),
        format!("get /a?b http/1.1\r\nhost: localhost:{port}\r\n\r\n")
    );
}

#[tokio::test]
async fn a_tunnel_carries_what_was_sent_along_with_the_request() {
    let (port, served) = server("pong").await;
    let request = format!("CONNECT 127.0.0.1:{port} HTTP/1.1\r\n\r\nping\r\n\r\n");
    let reply = ask(&proxy(Some(format!("localhost:{port}")), None), &request).await;
    assert_eq!(reply, "HTTP/1.1 200 OK\r\n\r\npong");
    assert_eq!(served.await.unwrap(), "ping\r\n\r\n");
}

#[tokio::test]
async fn the_users_proxy_is_asked_with_the_users_password() {
    for (request, response) in [
        ("CONNECT 192.0.2.1:22", "HTTP/1.1 200 OK\r\n\r\nhello"),
        ("GET http://192.0.2.1/a", RESPONSE),
    ] {
        let (port, served) = server(response).await;
        let reply = ask(&proxy(None, Some(port)), &format!("{request} HTTP/1.1\r\n\r\n")).await;
        assert!(reply.ends_with("hello"), "{reply}");
        let head = served.await.unwrap();
        assert!(head.starts_with(&request.to_lowercase()), "{head}");
        assert!(head.contains("proxy-authorization: basic bwu6chc="), "{head}");
    }
}
