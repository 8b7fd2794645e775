//! A small verbs program, which the command runs to show that the libraries work.
//!
//! It is a client like any other: it loads `libibverbs.so.1` and takes only C types from `sys`.
//! Two processes run [`client`] and [`server`], and swap addresses over a socket.

mod endpoint;
mod library;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::endpoint::{Address, BULK_BYTES, Endpoint, Transfer};

/// The message that ends the ping-pong.
const LAST_PING: u64 = u64::MAX;
const WRITE_SEED: u64 = 1;
const READ_SEED: u64 = 2;

/// Measures each operation for about `duration`, checks its data, and prints a line about it.
pub fn client(mut socket: UnixStream, duration: Duration) -> Result<()> {
    let end = connect(&mut socket)?;
    println!("Two processes are connected by RC queue pairs on {}.\n", end.device_name());

    let mut ping = 0;
    let (count, each) = repeat(duration, || {
        ping += 1;
        end.send(ping)?;
        let pong = end.receive()?;
        ensure!(pong == !ping, "message {ping} came back as {pong:#x}");
        Ok(())
    })?;
    end.send(LAST_PING)?;
    end.wait_for_sends()?;
    let one_way = each.as_secs_f64() * 1e6 / 2.0;
    println!("  SEND   8 B    {one_way:8.2} µs one way   {count:>8} round trips, each checked");

    fill(&end, WRITE_SEED);
    let writes = repeat(duration, || end.transfer(Transfer::Write))?;
    // The server checks what we wrote between these two meetings, and prepares what we read.
    meet(&mut socket)?;
    meet(&mut socket)?;
    report_bandwidth("WRITE", writes);

    let reads = repeat(duration, || end.transfer(Transfer::Read))?;
    verify(&end, READ_SEED).context("READ")?;
    report_bandwidth("READ", reads);
    meet(&mut socket)?;
    end.close()
}

/// Answers the pings, then sleeps on the socket while the client writes and reads its memory.
pub fn server(mut socket: UnixStream) -> Result<()> {
    let end = connect(&mut socket)?;
    loop {
        match end.receive()? {
            LAST_PING => break,
            ping => end.send(!ping)?,
        }
    }
    meet(&mut socket)?;
    verify(&end, WRITE_SEED).context("WRITE")?;
    fill(&end, READ_SEED);
    meet(&mut socket)?;
    meet(&mut socket)?;
    end.close()
}

fn connect(socket: &mut UnixStream) -> Result<Endpoint> {
    let mut end = Endpoint::open()?;
    let Address { gid, qpn, memory, rkey } = end.address();
    let peer = Address {
        gid: swap(socket, gid)?,
        qpn: u32::from_ne_bytes(swap(socket, qpn.to_ne_bytes())?),
        memory: u64::from_ne_bytes(swap(socket, memory.to_ne_bytes())?),
        rkey: u32::from_ne_bytes(swap(socket, rkey.to_ne_bytes())?),
    };
    end.connect(peer)?;
    meet(socket)?;
    Ok(end)
}

fn swap<const N: usize>(socket: &mut UnixStream, mut bytes: [u8; N]) -> Result<[u8; N]> {
    let swapped = socket.write_all(&bytes).and_then(|()| socket.read_exact(&mut bytes));
    swapped.context("the other process has gone")?;
    Ok(bytes)
}

fn meet(socket: &mut UnixStream) -> Result<()> {
    swap(socket, [0]).map(drop)
}

/// Returns how often `step` ran, and how long it took on average.
fn repeat(duration: Duration, mut step: impl FnMut() -> Result<()>) -> Result<(u32, Duration)> {
    /// Steps between looks at the clock, and in the warm-up.
    const BATCH: u32 = 16;

    let mut batch = || (0..BATCH).try_for_each(|_| step());
    batch()?;
    let start = Instant::now();
    let mut count = 0;
    while count == 0 || start.elapsed() < duration {
        batch()?;
        count += BATCH;
    }
    Ok((count, start.elapsed() / count))
}

fn report_bandwidth(operation: &str, (count, each): (u32, Duration)) {
    let rate = BULK_BYTES as f64 / each.as_secs_f64() / 1e9;
    println!(
        "  {operation:<5}  1 MiB  {rate:8.2} GB/s         {count:>8} transfers, every byte of the result checked"
    );
}

fn pattern(seed: u64) -> impl Iterator<Item = u64> {
    (seed << 32..).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn fill(end: &Endpoint, seed: u64) {
    end.bulk().iter().zip(pattern(seed)).for_each(|(word, value)| word.store(value, Relaxed));
}

fn verify(end: &Endpoint, seed: u64) -> Result<()> {
    for (index, (word, expected)) in end.bulk().iter().zip(pattern(seed)).enumerate() {
        ensure!(word.load(Relaxed) == expected, "the data is wrong at byte {}", index * 8);
    }
    Ok(())
}
