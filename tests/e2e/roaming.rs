//! Real ssh and rsync between hosts of their own, while relays fail and the device moves.

use crate::support::{Lab, Namespace, Process, Sshd, eventually};

const NETWORK: &str = "
links = [['HQ:1', 'R1:1'], ['HQ:2', 'R2:1'], ['DEVICE:1', 'R1:2'], ['DEVICE:2', 'R2:2']]
tls = { dir = 'certs', sealed = true }
nodes.R1 = { address = '10.0.1.2:7100', single_port = true }
nodes.R2 = { address = '10.0.2.2:7100', single_port = true }
nodes.HQ = { outbound = true, transit = false }
nodes.DEVICE = { outbound = true, transit = false, apps.ssh = { tcp = '@50', from = ['HQ'] } }
";

const SSH: &str =
    "ssh -F ssh/config -o 'ProxyCommand outernet connect --via 127.0.0.1:7100 %n/ssh'";

#[test]
#[ignore = "needs root, OpenSSH and rsync; run with --ignored"]
fn ssh_and_rsync_carry_on_while_relays_restart_and_the_device_changes_its_address() {
    let lab = Lab::with(NETWORK);
    lab.run("outernet certs net.toml").exits(0);
    let [router, r1, r2, hq, device] = [(); 5].map(|()| Namespace::new(&lab));
    router.set("ipv4/ip_forward", "1");
    for (host, net) in [&r1, &r2, &hq, &device].into_iter().zip(1..) {
        let addresses = [1, 2].map(|end| format!("10.0.{net}.{end}"));
        router.wire(host, &format!("net{net}"), [&addresses[0], &addresses[1]]);
        host.run(&format!("ip route add default via {}", addresses[0]));
    }
    let up = |host: &Namespace<'_>, name: &str| {
        lab.start(&host.script(&format!("outernet up net.toml --node {name}")))
    };
    let all_links_are_up = || {
        let status = || hq.spawn("outernet status --via 127.0.0.1:7100").wait().status;
        eventually("all is well", || status() == Some(0));
    };
    let mut relays = [up(&r1, "R1"), up(&r2, "R2")].map(Some);
    let _ends = [up(&hq, "HQ"), up(&device, "DEVICE")];
    let _sshd = Sshd::start_in(&lab, &device, "DEVICE", 50).expect("openssh-server is installed");
    all_links_are_up();

    let count = "'n=0; until [ -e ~/stop ]; do n=$((n+1)); echo $n; sleep 0.05; done'";
    let shell = hq.spawn(&format!("{SSH} DEVICE {count}"));
    // rsync runs for as long as the test needs it, since the far end reads slowly until then.
    lab.run("head -c 60000000 /dev/urandom > big").exits(0);
    let slowly = "until [ -e ~/stop ]; do dd bs=20000 count=1 status=none; sleep 0.05; done; cat";
    lab.write("slow-rsync", format!("exec rsync \"$@\" < <(exec 2>/dev/null; {slowly})"));
    let copy = lab.path("copy").display().to_string();
    let rsync = hq.spawn(&format!(
        "rsync --inplace --rsync-path 'bash ~/slow-rsync' -e \"{SSH}\" big DEVICE:{copy}"
    ));
    let both_move_on = || {
        let size = || lab.path("copy").metadata().map_or(0, |file| file.len());
        let lines = |shell: &Process| shell.out.so_far().lines().count();
        let (size_before, lines_before) = (size(), lines(&shell));
        eventually("both move on", || size() > size_before && lines(&shell) > lines_before + 10);
    };
    both_move_on();

    for (index, host, name) in [(0, &r1, "R1"), (1, &r2, "R2"), (0, &r1, "R1")] {
        relays[index] = None;
        both_move_on();
        relays[index] = Some(up(host, name));
        all_links_are_up();
    }
    device.run("ip address del 10.0.4.2/24 dev net4");
    device.run("ip address add 10.0.4.3/24 dev net4");
    device.run("ip route replace default via 10.0.4.1");
    both_move_on();

    lab.write("stop", "");
    let counted = shell.wait().exits(0);
    assert!(counted.lines().zip(1..).all(|(line, number)| line == number.to_string()), "{counted}");
    rsync.wait().exits(0);
    lab.run("cmp big copy").exits(0);
}
