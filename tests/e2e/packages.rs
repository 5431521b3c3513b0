//! What `.ci/packages` has built: the arm64 binary in a fleet, and the `.deb` under systemd.

use std::fs;

use crate::{
    manual::blocks,
    support::{Finished, Fleet, Lab, eventually, in_repository},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn built(name: &str) -> String {
    let path = in_repository("target").join(name);
    assert!(path.exists(), "run .ci/packages to make {}", path.display());
    path.display().to_string()
}

#[test]
#[ignore = "needs .ci/packages to have run, and qemu-user; run with --ignored"]
fn an_arm64_device_joins_and_takes_a_call_a_tunnel_and_a_queue() {
    let lab = Lab::new();
    let package = built(&format!("packages/outernet_{VERSION}_arm64.deb"));
    lab.run(&format!("dpkg-deb --extract {package} arm")).exits(0);
    let fleet = Fleet::on_loopback(&lab);
    let apps = "apps.cat = { exec = ['cat'], answer = true }
        apps.mock.tcp = '@50'
        apps.files = { inbox = 'in', keep_names = true }";
    let _core = fleet.with_relays(apps);
    let join = format!("qemu-aarch64 arm/usr/bin/outernet join {}", fleet.token("edge"));
    let device = fleet.spawn("edge", &join);
    fleet.wait_until_it_answers("edge/true");
    lab.run("seq 100000 > sent").exits(0);
    assert!(fleet.at_hq("call edge/cat sent").exits(0) == lab.read("sent"));

    let (target, tunnel) = (lab.mock(50), fleet.spawn("HQ", "outernet connect edge/mock < sent"));
    let mut far = target.accept();
    assert!(far.rest() == lab.read("sent"));
    far.say("answer");
    drop(far);
    assert_eq!(tunnel.wait().exits(0), "answer");

    device.stop().exits(0);
    fleet.at_hq("send --queue edge/files sent").exits(0);
    eventually("a relay carries it", || fleet.queue("HQ")[0]["carrier"].is_string());
    let _device = fleet.spawn("edge", &join);
    eventually("it is confirmed", || fleet.queue("HQ").is_empty());
    assert!(lab.read("edge/in/HQ/sent") == lab.read("sent"));
}

/// A container that has booted Debian. It is removed when dropped, and so is its image.
struct Machine<'a> {
    lab: &'a Lab,
    name: String,
}

impl<'a> Machine<'a> {
    /// `network` is Docker's option of that name.
    fn boot(lab: &'a Lab, network: &str) -> Self {
        let machine = Self { lab, name: format!("outernettest{}", fastrand::u64(..)) };
        let name = &machine.name;
        lab.run(&format!("docker import {} {name}", built("debian.tar"))).exits(0);
        // The tree of cgroups that it mounts is its own. The capability lets systemd build a sandbox.
        lab.run(&format!(
            "docker run -d --name {name} --network {network} --cgroupns private --cap-add SYS_ADMIN \
             --tmpfs /run --tmpfs /run/lock -e container=docker {name} \
             sh -c 'umount -R /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup && exec /lib/systemd/systemd'"
        ))
        .exits(0);
        eventually("it has booted", || {
            machine.run("systemctl is-active multi-user.target").status == Some(0)
        });
        machine
    }

    fn run(&self, script: &str) -> Finished {
        self.lab.write("script", script);
        self.lab.run(&format!("docker exec -i {} sh -e < script", self.name))
    }

    fn copy(&self, file: &str, to: &str) {
        self.lab.run(&format!("docker cp {} {}:{to}", built(file), self.name)).exits(0);
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.lab.run(&format!("docker rm -f {0}; docker rmi {0}", self.name));
    }
}

#[test]
#[ignore = "needs .ci/packages to have run, and Docker; run with --ignored"]
fn the_package_and_the_bare_binary_run_as_services_under_systemd() {
    let lab = Lab::new();
    let page = fs::read_to_string(in_repository("docs/devices.md")).unwrap().replace("sudo ", "");
    let [(_, service), (_, folder)] = blocks(&page).collect::<Vec<_>>()[..] else { panic!() };
    let hq = Machine::boot(&lab, "none");
    hq.copy(&format!("packages/outernet_{VERSION}_amd64.deb"), "/outernet.deb");
    hq.run("dpkg -i /outernet.deb; outernet init --public localhost:443 --service").exits(0);
    hq.run("useradd -m -G outernet worker; useradd -m stranger").exits(0);
    let as_user = |user: &str, script: &str| hq.run(&format!("su - {user} <<'END'\n{script}\nEND"));
    let operate = |script: &str| as_user("worker", script);
    as_user("stranger", "outernet invite edge").exits(2);
    operate("cat /var/lib/outernet/key").exits(1);
    operate(
        "cat >> /var/lib/outernet/network.toml <<'APPS'
apps.site = { folder = '/srv/site', writable = true }
apps.conf = { folder = 'conf', writable = true }
apps.sh = { exec = ['sh'], answer = true }
APPS",
    )
    .exits(0);

    let device = Machine::boot(&lab, &format!("container:{}", hq.name));
    device.copy(&format!("packages/outernet-{VERSION}-amd64"), "/root/outernet");
    let invitation = operate("outernet invite edge").exits(0);
    let token = invitation.split_whitespace().skip_while(|word| *word != "join").nth(1).unwrap();
    let service = service.replace("TOKEN", token).replace("outernet join", "/root/outernet join");
    device.run(&format!("USER=nobody\n{service}")).exits(0);
    device.run(folder).exits(0);
    eventually("it is back", || operate("outernet status").status == Some(0));
    assert!(operate("outernet apply").exits(0).contains("applied by"));
    operate("mkdir site; echo page > site/index; outernet push site edge/site").exits(0);
    operate("mkdir site/more; outernet push site edge/conf").exits(0);
    device.run("systemctl stop outernet; outernet up").fails(2, &["the service runs the node"]);
    device.run("outernet init --service --proxy none").exits(0);
    eventually("it is back", || operate("outernet call -n edge/sh").status == Some(0));
    device.run("outernet init --service --home /etc").fails(2, &["has other files"]);
    assert_eq!(device.run("cat /srv/site/index").exits(0), "page\n");
    let program = "id -un; ulimit -Sn; touch /srv/other /etc/other 2>&1 | grep -c Read-only";
    assert_eq!(
        operate(&format!("echo '{program}' | outernet call edge/sh")).exits(0),
        "outernet\n1024\n2\n"
    );
    let unit = device.run("systemctl is-enabled outernet; systemctl show -p OOMPolicy outernet");
    assert_eq!(unit.exits(0), "enabled\nOOMPolicy=continue\n");
    assert!(operate("outernet queue").exits(0).contains("0 waiting"));

    let process = || hq.run("systemctl show -p MainPID --value outernet").exits(0);
    let before = process();
    hq.run("dpkg -i /outernet.deb").exits(0);
    assert!(![&before, "0\n"].contains(&process().as_str()), "an upgrade restarts it");
    eventually("the device is back", || operate("outernet call -n edge/sh").status == Some(0));

    // The unit for a node of a network file.
    hq.run(
        "mkdir /etc/outernet; echo \"nodes.RED.address = '127.0.0.1:80'\" > /etc/outernet/network.toml
         systemctl enable --now outernet@RED; echo hello | outernet send --via 127.0.0.1:80 RED",
    )
    .exits(0);
    hq.run("test -s /usr/share/man/man1/outernet.1.gz; dpkg --purge outernet").exits(0);
    hq.run("test -s /var/lib/outernet/key; ! pgrep -x outernet").exits(0);
}
