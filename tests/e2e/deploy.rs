//! `outernet deploy`: its files, and a real API server's opinion of the manifests.

use std::{collections::BTreeSet, env, fs, os::unix::fs::PermissionsExt};

use yaml_rust2::{Yaml, YamlLoader};

use crate::support::{Lab, Process, eventually, in_repository};

/// Names that YAML, Docker or Kubernetes would misread, refuse or fold together.
const AWKWARD: &str = "
    links = [['no:1', 'a_b:1'], ['a_b:2', 'a-b:1'], ['a-b:2', '1e3:1'], ['1e3:2', '2026-12-25:1'], ['1e3:3', 'end-:1'], ['1e3:4', 'end-:2']]
    tls.dir = 'certs'
    faults = [{ link = 'no:1', delay = '1ms' }]
    nodes.no = { address = 'one:7000', terminals = [4], store = 's', forwards = [{ listen = '127.0.0.1:2222', to = 'a_b/ssh' }] }
    nodes.a_b = { address = 'two:7000', apps.ssh.tcp = 'host:22', apps.x = { exec = ['sh', '-c', 'echo \"$HOME\": #'] } }
    nodes.a-b = { address = 'three:7000', app.inbox = 'in', ports.1.listen = '0.0.0.0:9000', terminals = [4] }
    nodes.1e3 = { address = 'four:7000', single_port = true }
    nodes.2026-12-25 = { outbound = true }
    nodes.end- = { address = 'six:7000' }";

fn deployed(platform: &str) -> Lab {
    let lab = Lab::with(AWKWARD);
    let deploy = format!("outernet deploy net.toml --to {platform} --out out");
    lab.run(&deploy).fails(2, &["certs/"]);
    lab.run("outernet certs net.toml && cat certs/outernet-ca.key >> certs/outernet-ca.crt")
        .exits(0);
    lab.run(&deploy).exits(0);
    lab.run(&deploy).fails(2, &["is there already; add --force"]);
    let again =
        lab.run(&format!("mkdir -p out/keys/gone && {deploy} --force && rmdir out/keys/gone"));
    assert_eq!(again.log.matches("may hold a key").count(), 1, "{}", again.log);
    again.exits(0);
    let secret = lab.read("certs/outernet-ca.key").lines().nth(2).unwrap().to_owned();
    lab.run(&format!("grep -rF -- '{secret}' out")).exits(1);
    lab
}

fn documents(text: &str) -> Vec<Yaml> {
    YamlLoader::load_from_str(text).unwrap()
}

fn keys(table: &Yaml) -> Vec<&str> {
    let mut keys: Vec<_> =
        table.as_hash().unwrap().keys().map(|key| key.as_str().unwrap()).collect();
    keys.sort();
    keys
}

fn mode(lab: &Lab, path: &str) -> u32 {
    fs::metadata(lab.path(path)).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_compose_file_has_safe_names_a_network_for_each_link_and_one_key_for_each_node() {
    let lab = deployed("compose");
    let file = &documents(&lab.read("out/docker-compose.yml"))[0];
    assert_eq!(
        keys(&file["services"]),
        ["a-b", "a-b-2", "end", "node-1e3", "node-2026-12-25", "node-no"]
    );
    assert_eq!(keys(&file["services"]["end"]["networks"]), ["node-1e3-end", "node-1e3-end-2"]);
    assert_eq!(file["services"]["node-1e3"]["command"][2].as_str(), Some("--node=1e3"));
    let published =
        ["node-no", "a-b-2"].map(|name| file["services"][name]["ports"][0].as_str().unwrap());
    assert_eq!(published, ["127.0.0.1:7004:7104", "127.0.0.1:7005:7104"]);
    assert_eq!(
        (lab.list("out/keys/a-b"), mode(&lab, "out/keys")),
        (["a_b.crt", "a_b.key", "outernet-ca.crt"].map(String::from).into(), 0o700)
    );
    let [before, after] = ["net.toml", "out/config/network.toml"].map(|file| {
        lab.run(&format!(
            "outernet check --all {file} | grep -e ' -> ' -e 'has a fault' | sed 's/.*note: //'"
        ))
        .exits(0)
    });
    assert!(
        before == after && before.contains("no -> end-: delivered to end-"),
        "{before}\n{after}"
    );
    lab.run("outernet deploy net.toml --to compose --out new --image 'x $HOME'")
        .fails(2, &["an image's name"]);
    lab.run("outernet deploy out/config/network.toml --to compose --out out --force").exits(2);
}

/// The repository's own file differs in building its image, and in its paths and names of volumes.
#[test]
fn the_repositorys_compose_file_is_what_deploy_makes() {
    let lab = Lab::new();
    let network = in_repository("config/compose.toml");
    lab.run(&format!("outernet deploy '{}' --to compose --out out", network.display())).exits(0);
    let made = &documents(&lab.read("out/docker-compose.yml"))[0];
    let ours = &documents(
        &fs::read_to_string(in_repository("docker-compose.yml"))
            .unwrap()
            .replace("${OUTERNET_PORT:-7104}", "7104"),
    )[0];
    assert_eq!(
        (keys(&made["services"]), keys(&made["networks"])),
        (keys(&ours["services"]), keys(&ours["networks"]))
    );
    let networks = |service: &Yaml| match &service["networks"] {
        Yaml::Array(names) => names
            .iter()
            .map(|name| name.as_str().unwrap())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect::<Vec<_>>()
            .join(" "),
        table => keys(table).join(" "),
    };
    for name in keys(&ours["services"]) {
        let (made, ours, shared) =
            (&made["services"][name], &ours["services"][name], &ours["x-node"]);
        assert_eq!((networks(made), &made["ports"]), (networks(ours), &ours["ports"]));
        for key in ["read_only", "tmpfs", "cap_drop", "security_opt", "restart"] {
            assert_eq!(made[key], shared[key], "{key}");
        }
    }
}

#[test]
#[ignore = "needs kube-apiserver and etcd in the folder OUTERNET_KUBERNETES, and curl; run with --ignored"]
fn a_real_api_server_accepts_the_manifests_with_strict_validation() {
    let (lab, programs) = (deployed("kubernetes"), env::var("OUTERNET_KUBERNETES").unwrap());
    assert_eq!(mode(&lab, "out/secrets.yaml"), 0o600);
    lab.write("tokens", "token,test,1,system:masters\n");
    lab.run("openssl genrsa -out accounts.key 2048").exits(0);
    let _etcd = Process::spawn(lab.shell(&format!(
        "exec {programs}/etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls http://@1 --advertise-client-urls http://@1 \
         --listen-peer-urls http://@2 --initial-advertise-peer-urls http://@2 --initial-cluster default=http://@2"
    )));
    let _server = Process::spawn(lab.shell(&format!(
        "exec {programs}/kube-apiserver --etcd-servers http://@1 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 --secure-port %3 \
         --endpoint-reconciler-type none --cert-dir api --token-auth-file tokens --service-cluster-ip-range 10.96.0.0/16 \
         --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer test"
    )));
    let curl = |path: &str, more: &str| {
        lab.run(&format!(
            "curl -sik --noproxy '*' -H 'Authorization: Bearer token' 'https://@3{path}' {more}"
        ))
        .out
    };
    eventually("the API server is ready", || {
        curl("/readyz", "").ends_with("\nok")
            && curl("/api/v1/namespaces/default", "").contains("Active")
    });
    let post = |document: &str| {
        let object = &documents(document)[0];
        let (version, kind) =
            (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        let (group, resource) = (
            if version == "v1" { "api" } else { "apis" },
            format!("{}s", kind.to_lowercase()).replace("cys", "cies"),
        );
        lab.write("object.yaml", document);
        curl(
            &format!("/{group}/{version}/namespaces/default/{resource}?fieldValidation=Strict"),
            "-H 'Content-Type: application/yaml' --data-binary @object.yaml",
        )
    };
    let text = lab.read("out/outernet.yaml") + &lab.read("out/secrets.yaml");
    let objects: Vec<_> = text.split("\n---\n").skip(1).collect();
    assert_eq!(objects.len(), 1 + (1 + 6) + 3 * 6 + 2);
    for object in &objects {
        let answer = post(object);
        assert!(
            answer.starts_with("HTTP/2 201") && !answer.contains("\nwarning:"),
            "{answer}\n{object}"
        );
    }
    let mistaken = objects
        .iter()
        .find(|object| object.contains("fsGroup"))
        .unwrap()
        .replace("fsGroup", "fsGroups");
    assert!(post(&mistaken).contains("strict decoding error"));

    // A second deployment adds a store, and removes a node with its link.
    let kubectl =
        format!("export KUBECONFIG=$PWD/kube KUBECACHEDIR=$PWD/cache PATH={programs}:$PATH");
    lab.run(&format!(
        "{kubectl}; kubectl config set-cluster it --server https://@3 --insecure-skip-tls-verify
         kubectl config set-credentials it --token token
         kubectl config set-context it --cluster it --user it && kubectl config use-context it"
    ))
    .exits(0);
    let apply = || {
        let said = lab.run("outernet deploy net.toml --to kubernetes --out out --force");
        let said = said.out + &said.log;
        let command = said[said.find("kubectl apply").unwrap()..].lines().next().unwrap();
        lab.run(&format!("{kubectl}; cd out; {command}")).exits(0)
    };
    apply();
    let file = AWKWARD.replace("single_port = true", "single_port = true, store = 't'");
    let file = file.replace("['1e3:2', '2026-12-25:1'], ", "");
    lab.set_network(&file.replace("nodes.2026-12-25 = { outbound = true }", ""));
    let changes = apply();
    for change in [
        "persistentvolumeclaim/data-node-1e3-0 created",
        "statefulset.apps/node-1e3 configured",
        "statefulset.apps/node-2026-12-25 pruned",
        "to-node-2026-12-25 pruned",
    ] {
        assert!(changes.contains(change), "{change} is not in:\n{changes}");
    }
    assert!(
        !lab.run(&format!("{kubectl}; kubectl get networkpolicy -o yaml"))
            .exits(0)
            .contains("node-2026")
    );
}

/// What `deploy` makes of `network`.
fn made_of(network: &str, platform: &str) -> Vec<Yaml> {
    let lab = Lab::with(network);
    lab.run(&format!("outernet deploy net.toml --to {platform} --out out")).exits(0);
    documents(&lab.read(if platform == "compose" {
        "out/docker-compose.yml"
    } else {
        "out/outernet.yaml"
    }))
}

fn of_kind<'a>(objects: &'a [Yaml], kind: &str) -> Vec<&'a Yaml> {
    objects.iter().filter(|object| object["kind"].as_str() == Some(kind)).collect()
}

const TWINS: &str = "links = [['relay:1', 'relay-0:1']]
    limits = { drain_timeout = '1m', queue = '40GiB' }
    nodes.relay = { address = 'one:7000', store = 's' }
    nodes.relay-0 = { address = 'two:7000', app = { exec = ['echo', '''a  \nb'''], from = ['relay', 'relay-0'] } }";

#[test]
fn a_changed_file_changes_every_container_and_the_same_file_none() {
    let tighter = TWINS.replace("from = ['relay', ", "from = [");
    let files = [TWINS, TWINS, &tighter];
    let services = files.map(|file| made_of(file, "compose")[0]["services"]["relay-0"].clone());
    assert!(services[0] == services[1] && services[0] != services[2]);
    assert_eq!(services[0]["stop_grace_period"].as_str(), Some("63s"));
    let pods = files.map(|file| {
        of_kind(&made_of(file, "kubernetes"), "StatefulSet")[1]["spec"]["template"].clone()
    });
    assert!(pods[0] == pods[1] && pods[0] != pods[2]);
}

#[test]
fn manifests_follow_the_limits_keep_blanks_and_give_no_service_the_name_of_a_pod() {
    let objects = made_of(TWINS, "kubernetes");
    let sets = of_kind(&objects, "StatefulSet");
    let names: Vec<_> = sets.iter().map(|set| set["metadata"]["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["relay", "relay-0-2"]);
    let pod = &sets[0]["spec"]["template"]["spec"];
    assert_eq!(pod["terminationGracePeriodSeconds"].as_i64(), Some(63));
    assert!(!pod["containers"][0]["startupProbe"].is_badvalue());
    let mut volumes = pod["volumes"].as_vec().unwrap().iter();
    assert!(volumes.any(|volume| volume["emptyDir"]["medium"].as_str() == Some("Memory")));
    let claim = &of_kind(&objects, "PersistentVolumeClaim")[0]["spec"];
    assert_eq!(claim["resources"]["requests"]["storage"].as_str(), Some("61Gi"));
    let file = of_kind(&objects, "ConfigMap")[0]["data"]["network.toml"].as_str().unwrap();
    assert!(file.contains("a  \nb"), "{file}");

    let lab = Lab::with(&TWINS.replace("'echo'", &format!("'echo', '{}'", "x".repeat(1 << 20))));
    lab.run("outernet deploy net.toml --to kubernetes --out out").fails(2, &["a ConfigMap holds"]);
    assert!(!lab.path("out/outernet.yaml").exists());
}
