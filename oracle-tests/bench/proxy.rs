//! A download from a server of our own on loopback, through agbox's proxy and directly.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

use crate::Bench;
use crate::generate::Size;
use crate::measure::{in_turn, run};
use crate::table::Row;

const MEGABYTE: usize = 1_000_000;
const BYTES: usize = 2_000 * MEGABYTE;

pub fn measure(bench: &Bench) -> Result<Vec<Row>> {
    let home = bench.home(Size::Usual)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    // A download that fails shows on the client's side.
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = serve(client)));

    let url = format!("http://{address}/");
    let curl =
        ["--silent", "--fail", "--output", "/dev/null", "--write-out", "%{size_download}", &url];
    let mut rows = Vec::new();
    for (what, way) in
        [("tunnelled, as HTTPS is", "--proxytunnel"), ("plain HTTP", "--no-proxytunnel")]
    {
        let mut boxed =
            home.agbox(&format!("shell --engine native --allow {address} -- curl {way}"));
        // With no exceptions, loopback goes through the proxy too.
        boxed.args(["--noproxy", ""]).args(curl);
        let mut direct = home.command("curl");
        direct.args(curl);
        let whole = BYTES.to_string();
        let times = in_turn(15, || {
            Ok([run(&mut boxed)?.saying(&whole)?, run(&mut direct)?.saying(&whole)?])
        })?;
        rows.push(Row::ratio(&format!("2 GB through the proxy, {what}"), times, "direct", 2.0));
    }
    Ok(rows)
}

fn serve(mut client: TcpStream) -> std::io::Result<()> {
    BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
    write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {BYTES}\r\nConnection: close\r\n\r\n")?;
    let megabyte = vec![b'x'; MEGABYTE];
    (0..BYTES / MEGABYTE).try_for_each(|_| client.write_all(&megabyte))
}
