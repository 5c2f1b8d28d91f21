//! Joins two TCP connections.

use std::cell::RefCell;
use std::io::{self, ErrorKind};

use bytes::Bytes;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;

const CHUNK_BYTES: usize = 1 << 20;

thread_local! {
    /// All connections share it, so that an idle or stalled one holds no memory.
    static CHUNK: RefCell<Vec<u8>> = vec![0; CHUNK_BYTES].into();
}

pub struct Connection {
    pub stream: TcpStream,
    /// What was read from it along with an HTTP head.
    pub read_ahead: Bytes,
}

impl From<TcpStream> for Connection {
    fn from(stream: TcpStream) -> Self {
        Self { stream, read_ahead: Bytes::new() }
    }
}

/// Returns when both have ended, or either has failed.
pub async fn relay(mut one: Connection, mut other: Connection) {
    let (from_one, to_one) = one.stream.split();
    let (from_other, to_other) = other.stream.split();
    let _ = tokio::try_join!(
        pump(one.read_ahead, from_one.as_ref(), to_other),
        pump(other.read_ahead, from_other.as_ref(), to_one),
    );
}

async fn pump(
    read_ahead: Bytes,
    from: &TcpStream,
    mut to: tokio::net::tcp::WriteHalf<'_>,
) -> io::Result<()> {
    to.write_all(&read_ahead).await?;
    while from.async_io(Interest::READABLE, || pass_chunk(from, to.as_ref())).await? {
        to.writable().await?;
    }
    to.shutdown().await
}

/// Returns whether `from` is still open. What `to` has no room for stays in the kernel's queue.
fn pass_chunk(from: &TcpStream, to: &TcpStream) -> io::Result<bool> {
    CHUNK.with_borrow_mut(|chunk| {
        let (length, _) = recv(from, &mut chunk[..], RecvFlags::PEEK)?;
        if length == 0 {
            return Ok(false);
        }
        let sent = match to.try_write(&chunk[..length]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            sent => sent?,
        };
        // Discards them, without a second copy.
        recv(from, &mut chunk[..sent], RecvFlags::TRUNC)?;
        Ok(true)
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    async fn relayed(read_ahead: &'static [u8]) -> (TcpStream, TcpStream) {
        let ((client, stream), (other, server)) = (pair().await, pair().await);
        tokio::spawn(relay(Connection { stream, read_ahead: read_ahead.into() }, other.into()));
        (client, server)
    }

    #[tokio::test]
    async fn what_a_stalled_reader_has_no_room_for_stays_in_the_kernel() {
        let ((mut client, from), (to, _stalled)) = (pair().await, pair().await);
        client.write_all(b"waiting").await.unwrap();
        from.readable().await.unwrap();
        to.writable().await.unwrap();
        while to.try_write(&[0; 1 << 16]).is_ok() {}
        assert!(pass_chunk(&from, &to).unwrap());
        let mut queued = [0; 7];
        from.try_read(&mut queued).unwrap();
        assert_eq!(&queued, b"waiting");
    }

    #[tokio::test]
    async fn a_stalled_or_broken_connection_neither_delays_nor_taints_another() {
        let flood = |mut stream: TcpStream| async move {
            while stream.write_all(&[b'!'; 1 << 16]).await.is_ok() {}
        };
        let ((_stalled, first), (broken, second)) = (relayed(b"").await, relayed(b"").await);
        tokio::spawn(flood(first));
        tokio::spawn(flood(second));
        broken.readable().await.unwrap();
        drop(broken);

        let (mut client, mut server) = relayed(b"early ").await;
        let mut sent = vec![0; 16 << 20];
        fastrand::Rng::with_seed(1).fill(&mut sent);
        let send = async {
            client.write_all(&sent).await.unwrap();
            client.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        tokio::join!(send, server.read_to_end(&mut received)).1.unwrap();
        assert!(received == [b"early ", &sent[..]].concat());

        // One direction has ended, and the other still works.
        server.write_all(b"reply").await.unwrap();
        drop(server);
        let mut reply = String::new();
        client.read_to_string(&mut reply).await.unwrap();
        assert_eq!(reply, "reply");
    }
}
