//! The network that the guest gives a sandbox with no namespace.

use std::io::{ErrorKind, Read};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use cofferdam::{Child, Command, Event, Rules, Sandbox, SandboxBuilder};

use super::backend;
use crate::support::{assert_has, fail, on_host, run};

const PRELUDE: &str = "
import ctypes, errno, os, signal, socket, struct, sys, threading, time
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM
def outcome(call, *arguments):
    try: call(*arguments)
    except OSError as error: return errno.errorcode[error.errno]
    return 'done'
";

fn python(script: &str) -> Command {
    Command::new("/usr/bin/python3").args(["-uc", &format!("{PRELUDE}{script}")])
}

async fn prints(sandbox: &dyn Sandbox, script: &str) -> String {
    let output = sandbox.exec(python(script)).await.unwrap();
    assert!(output.success(), "{output:?}");
    output.stdout().to_string().trim_end().into()
}

async fn first_line(child: &mut Child) -> String {
    let mut line = String::new();
    while !line.ends_with('\n') {
        match child.next_event().await.unwrap() {
            Event::Stdout(data) => line += std::str::from_utf8(&data).unwrap(),
            other => panic!("{other:?}"),
        }
    }
    line.trim_end().into()
}

async fn offline() -> Box<dyn Sandbox> {
    SandboxBuilder::new(backend()).create().await.unwrap()
}

#[tokio::test]
async fn servers_inside_work_on_ports_that_the_host_and_another_sandbox_have_too() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let serve = format!(
        "
server = socket.create_server(('', {port})); print(server.getsockname())
while client := server.accept()[0]: client.sendall(os.getcwd().encode()); client.close()"
    );
    let ask = format!(
        "sock = socket.create_connection(('localhost', {port})); print(sock.getpeername(), sock.recv(999).decode())"
    );
    let mut running = Vec::new();
    for sandbox in [offline().await, offline().await] {
        let mut server = sandbox.spawn(python(&serve)).await.unwrap();
        assert_eq!(first_line(&mut server).await, format!("('0.0.0.0', {port})"));
        running.push((sandbox, server));
    }
    for (sandbox, _) in &running {
        let expected = format!("('127.0.0.1', {port}) {}", sandbox.workspace().display());
        assert_eq!(prints(&**sandbox, &ask).await, expected);
    }

    let life_cycle = "
def listen(family, host):
    sock = socket.socket(family); sock.bind((host, 8080)); sock.listen(); return sock
dial = lambda host: outcome(socket.create_connection, (host, 8080))
both = listen(AF_INET6, '::')
print(dial('127.0.0.1'), dial('::1'), outcome(listen, AF_INET, '127.0.0.1'))
both.close()
print(dial('127.0.0.1'))
one = listen(AF_INET, '127.0.0.1')
print(dial('127.0.0.1'), dial('::1'), outcome(listen, AF_INET, '192.0.2.1'))
for _ in range(3000): socket.socket().close()";
    assert_eq!(
        prints(&*offline().await, life_cycle).await,
        "done done EADDRINUSE\nECONNREFUSED\ndone ECONNREFUSED EADDRNOTAVAIL"
    );
}

#[tokio::test]
async fn datagrams_arrive_with_their_senders_and_a_blocked_call_sees_time_outs_and_signals() {
    let script = "
for family, name in [(AF_INET, ('127.0.0.1', 5353)), (AF_INET6, ('::1', 5353)), (AF_UNIX, 'mailbox')]:
    server, client = socket.socket(family, SOCK_DGRAM), socket.socket(family, SOCK_DGRAM)
    server.bind(name)
    if family == AF_UNIX: client.bind('\\0sender')
    threading.Timer(0.1, client.sendto, [b'one', name]).start()
    data, sender = server.recvfrom(9)
    server.sendmsg([b't', b'wo'], [], 0, sender)
    reply, _, _, source = client.recvmsg(9)
    client.connect(name); client.send(b'three'); client.send(b'four')
    print(data, reply, source == server.getsockname(), server.recv(9), server.recvfrom(9) == (b'four', sender))
server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('ll', 0, 100000))
print(outcome(server.recvfrom, 9))
signal.signal(signal.SIGALRM, lambda *_: sys.exit(print('interrupted')))
signal.setitimer(signal.ITIMER_REAL, 0.1)
client.recvfrom(9)";
    let exchange = "b'one' b'two' True b'three' True\n".repeat(3);
    assert_eq!(prints(&*offline().await, script).await, exchange + "EAGAIN\ninterrupted");
}

#[tokio::test]
async fn getaddrinfo_can_sort_addresses_of_both_families() {
    let script = "
probe = socket.socket(AF_INET6, SOCK_DGRAM)
for address in ['::1', '::ffff:127.0.0.1']:
    probe.connect((address, 80))
    print(probe.getsockname()[0])
print(len(socket.getaddrinfo(None, 80, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)))";
    assert_eq!(prints(&*offline().await, script).await, "::1\n::ffff:127.0.0.1\n2");
}

#[tokio::test]
async fn no_port_or_socket_of_the_host_or_of_another_sandbox_can_be_reached() {
    let outside = tempfile::tempdir().unwrap();
    let stream = TcpListener::bind("127.0.0.1:0").unwrap();
    let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
    let name = outside.path().display().to_string();
    let hidden = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let file = UnixListener::bind(outside.path().join("stream")).unwrap();
    let mailbox = UnixDatagram::bind(outside.path().join("mailbox")).unwrap();
    on_host(outside.path(), "chmod -R a+rwX .");
    let other = offline().await;
    let serve = "server = socket.create_server(('127.0.0.1', 0)); print(server.getsockname()[1]); time.sleep(99)";
    let mut server = other.spawn(python(serve)).await.unwrap();
    let script = format!(
        "
tcp, udp, name = ('127.0.0.1', {}), ('127.0.0.1', {}), '{name}'
def through_a_link(): os.symlink(name + '/stream', 'link'); socket.socket(AF_UNIX).connect('link')
print(*[outcome(*attempt) for attempt in [
    (socket.socket().connect, tcp),
    (socket.socket().connect, ('0.0.0.0', tcp[1])),
    (socket.socket(AF_UNIX).connect, '\\0' + name),
    (through_a_link,),
    (socket.socket(AF_UNIX, SOCK_DGRAM).sendto, b'x', name + '/mailbox'),
    (socket.socket(AF_UNIX).bind, name + '/own'),
    (socket.socket().setsockopt, socket.IPPROTO_IP, socket.IP_OPTIONS, b'\\1' * 4),
    (socket.socket(type=SOCK_DGRAM).sendto, b'x', udp),
    (socket.socket(type=SOCK_DGRAM).sendmsg, [b'x'], [], 0, udp),
]])
print(outcome(socket.socket().sendto, b'x', socket.MSG_FASTOPEN, tcp), file=sys.stderr)",
        stream.local_addr().unwrap().port(),
        datagrams.local_addr().unwrap().port(),
    );
    assert_eq!(
        prints(&*offline().await, &script).await,
        "ECONNREFUSED ".repeat(5) + "EACCES ENOPROTOOPT done done"
    );
    let to_neighbour = format!(
        "print(outcome(socket.socket().connect, ('127.0.0.1', {})))",
        first_line(&mut server).await
    );
    assert_eq!(prints(&*offline().await, &to_neighbour).await, "ECONNREFUSED");
    assert_eq!(prints(&*other, &to_neighbour).await, "done");

    stream.set_nonblocking(true).and(datagrams.set_nonblocking(true)).unwrap();
    hidden.set_nonblocking(true).and(file.set_nonblocking(true)).unwrap();
    mailbox.set_nonblocking(true).unwrap();
    let arrivals = || {
        let accepted = [stream.accept().is_ok(), hidden.accept().is_ok(), file.accept().is_ok()];
        (accepted, [datagrams.recv(&mut [0]).is_ok(), mailbox.recv(&mut [0]).is_ok()])
    };
    assert_eq!(arrivals(), ([false; 3], [false; 2]));
    std::fs::write(outside.path().join("script.py"), PRELUDE.to_owned() + &script).unwrap();
    assert_eq!(
        on_host(outside.path(), "/usr/bin/python3 script.py").trim_end(),
        ["done"; 9].join(" ")
    );
    assert_eq!(arrivals(), ([true; 3], [true; 2]));
}

#[tokio::test]
async fn changing_an_address_while_the_call_is_judged_gains_nothing() {
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!(
        "
server = socket.create_server(('127.0.0.1', 0), backlog=4096)
ports = [struct.pack('!H', port) for port in [server.getsockname()[1], {}]]
import mmap
shared = mmap.mmap(-1, 16); shared[:8] = struct.pack('H', AF_INET) + ports[0] + socket.inet_aton('127.0.0.1')
if (flipper := os.fork()) == 0:
    while True: shared[2:4] = ports[0]; shared[2:4] = ports[1]
address, connect = (ctypes.c_char * 16).from_buffer(shared), ctypes.CDLL(None).connect
results = set()
for _ in range(2000):
    with socket.socket() as sock: results.add(connect(sock.fileno(), address, 16))
os.kill(flipper, 9)
print(sorted(results))",
        outside.local_addr().unwrap().port()
    );
    assert_eq!(prints(&*offline().await, &script).await, "[-1, 0]");
    outside.set_nonblocking(true).unwrap();
    assert_eq!(outside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_gateway_answers_for_any_dns_server_and_serves_no_process_of_the_hosts() {
    let url = crate::mock::serve(|_| std::future::ready(("200 OK".into(), "reached".into()))).await;
    let port = url.rsplit(':').next().unwrap();
    let policy = format!("network = {{ allow = ['a.test:{port}'], hosts.'a.test' = '127.0.0.1' }}");
    let sandbox = SandboxBuilder::new(backend()).policy(Rules::from_toml(&policy).unwrap());
    let sandbox = sandbox.create().await.unwrap();
    assert_eq!(run(&*sandbox, &format!("curl -sS a.test:{port}")).await, "reached");
    assert_has(&fail(&*sandbox, &format!("curl -sS {url}")).await, "connect");

    // Such a resolver sends to an address, and drops a reply from any other.
    let lookup = "
sock = socket.socket(type=SOCK_DGRAM)
sock.sendto(b'id\\1\\0\\0\\1' + bytes(6) + b'\\1a\\4test\\0\\0\\1\\0\\1', ('127.9.9.9', 53))
reply, source = sock.recvfrom(512)
print(source, socket.inet_ntoa(reply[-4:]) == socket.gethostbyname('a.test'))";
    assert_eq!(prints(&*sandbox, lookup).await, "('127.9.9.9', 53) True");

    // The host's table of connections shows where the guest really listens.
    let find = format!(
        "
sock = socket.create_connection(('a.test', {port})); own = ':%04X' % sock.getsockname()[1]
print(*[int(row[2][-4:], 16) for row in map(str.split, open('/proc/net/tcp')) if row[1].endswith(own) and row[2].startswith('3500007F')][:1])"
    );
    let real: u16 = prints(&*sandbox, &find).await.parse().unwrap();
    let mut stranger = TcpStream::connect(("127.0.0.53", real)).unwrap();
    stranger.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
}

#[tokio::test]
async fn no_program_of_the_hosts_can_connect_to_a_server_inside() {
    let sandbox = offline().await;
    // Port 0 shows the real port. The second option would take the key off the socket.
    let serve = "
server = socket.create_server(('127.0.0.1', 0)); print(server.getsockname()[1], outcome(server.setsockopt, 6, 32, bytes(216)))
while client := server.accept()[0]: client.sendall(b'inside'); client.close()";
    let mut server = sandbox.spawn(python(serve)).await.unwrap();
    let line = first_line(&mut server).await;
    let (port, removal) = line.split_once(' ').unwrap();
    assert_eq!(removal, "ENOPROTOOPT");
    let address = ([127, 0, 0, 1], port.parse().unwrap()).into();
    assert!(TcpStream::connect_timeout(&address, std::time::Duration::from_millis(500)).is_err());
    let ask = format!("print(socket.create_connection(('localhost', {port})).recv(9).decode())");
    assert_eq!(prints(&*sandbox, &ask).await, "inside");
}
