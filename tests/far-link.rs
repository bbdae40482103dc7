//! A slow link, such as the one between a laptop and a cluster across the internet.
//!
//!     rustc -O --edition 2024 far-link.rs
//!     kube-testbed run ./far-link ROUND_TRIP_MS MEGABITS ADDRESS[,ADDRESS]...
//!     nsenter --net --target PID -- CMD...
//!
//! The process moves to a network namespace of its own, where commands join it by `nsenter`.
//! Their packets cross a pair of TUN devices, so TCP's handshake, slow start and windows are real.
//! Only the listed addresses answer. Packets for any other are dropped in silence, as those for a
//! pod are from a laptop.
//!
//! For each line on its standard input, it prints the bytes that the far end has sent and
//! received so far. The first answer shows that the link is up, and the end of the input takes it
//! down. It needs root, and must start in a namespace with no route out.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const TEST_NETWORKS: &str = "10.212.0.0/14";
/// Larger than the internet's, so that two cores can carry a gigabit. Slow start is that much
/// quicker for every tool.
const MTU: usize = 9000;
/// A packet that would queue for longer than this is dropped.
const BUFFER: Duration = Duration::from_millis(100);

unsafe extern "C" {
    fn ioctl(fd: i32, request: u64, ...) -> i32;
    fn unshare(flags: i32) -> i32;
}

/// The delay and rate of one direction.
#[derive(Clone, Copy)]
struct Shape {
    delay: Duration,
    megabits: f64,
}

fn ip(words: &str) {
    let status = Command::new("ip").args(words.split(' ')).status();
    assert!(status.expect("iproute2").success(), "ip {words}");
}

fn tun(name: &str, address: &str) -> File {
    const TUNSETIFF: u64 = 0x4004_54ca;
    const TUN_WITHOUT_HEADER: u16 = 0x1001;
    let device = File::options().read(true).write(true).open("/dev/net/tun");
    let device = device.expect("/dev/net/tun");
    let mut request = [0u8; 40];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[16..18].copy_from_slice(&TUN_WITHOUT_HEADER.to_ne_bytes());
    // SAFETY: `request` has the size and layout of the `ifreq` that this call reads and writes.
    let result = unsafe { ioctl(device.as_raw_fd(), TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0, "making {name}: {}", io::Error::last_os_error());
    ip(&format!("address add {address}/30 dev {name}"));
    ip(&format!("link set {name} mtu {MTU} txqueuelen 5000 up"));
    device
}

fn enter_new_network() {
    const CLONE_NEWNET: i32 = 0x4000_0000;
    // SAFETY: the call takes no pointer.
    let result = unsafe { unshare(CLONE_NEWNET) };
    assert_eq!(result, 0, "unshare: {}", io::Error::last_os_error());
}

/// The destination of an IPv4 packet.
fn destination(packet: &[u8]) -> Option<Ipv4Addr> {
    let octets: [u8; 4] = packet.get(16..20)?.try_into().ok()?;
    (packet[0] >> 4 == 4).then(|| octets.into())
}

/// Starts to carry the packets whose destination `passes`, and returns the count of their bytes.
fn carry(
    from: &File,
    to: &File,
    shape: Shape,
    passes: impl Fn(Ipv4Addr) -> bool + Send + 'static,
) -> Arc<AtomicU64> {
    let mut from = from.try_clone().expect("a descriptor");
    let mut to = to.try_clone().expect("a descriptor");
    let carried = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&carried);
    let (queue, in_flight) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = [0; MTU];
        let mut free_at = Instant::now();
        while let Ok(length) = from.read(&mut buffer) {
            let packet = &buffer[..length];
            let now = Instant::now();
            if free_at < now + BUFFER && destination(packet).is_some_and(&passes) {
                let sending = Duration::from_secs_f64(length as f64 * 8e-6 / shape.megabits);
                free_at = free_at.max(now) + sending;
                counter.fetch_add(length as u64, Ordering::Relaxed);
                _ = queue.send((free_at + shape.delay, packet.to_vec()));
            }
        }
    });
    thread::spawn(move || {
        for (due, packet) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            _ = to.write(&packet);
        }
    });
    carried
}

fn parse(words: &[String]) -> Option<(Shape, Vec<Ipv4Addr>)> {
    let [round_trip, megabits, addresses] = words else {
        return None;
    };
    let delay = Duration::try_from_secs_f64(round_trip.parse::<f64>().ok()? / 2e3).ok()?;
    let megabits = megabits.parse().ok().filter(|&rate| rate > 0.0)?;
    let reachable: Result<_, _> = addresses.split(',').map(str::parse).collect();
    Some((Shape { delay, megabits }, reachable.ok()?))
}

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let Some((shape, reachable)) = parse(&words) else {
        eprintln!("usage: far-link ROUND_TRIP_MS MEGABITS ADDRESS[,ADDRESS]...");
        process::exit(2);
    };

    // Each link takes a /30 of 10.216.0.0/16, so that several can be up at once.
    let number = process::id() % 16384;
    let address = |host: u32| format!("10.216.{}.{}", number / 64, number % 64 * 4 + host);
    let near = tun(&format!("far{number}"), &address(1));
    enter_new_network();
    let far = tun("uplink", &address(2));
    ip("link set lo up");
    ip(&format!("route add {TEST_NETWORKS} dev uplink"));

    let sent = carry(&far, &near, shape, move |to| reachable.contains(&to));
    let received = carry(&near, &far, shape, |_| true);
    for _ in io::stdin().lines().map_while(Result::ok) {
        let sent = sent.load(Ordering::Relaxed);
        let received = received.load(Ordering::Relaxed);
        println!("{sent} {received}");
    }
}
