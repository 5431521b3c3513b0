//! Manifests: a StatefulSet and a Service for each node, and a NetworkPolicy for each link.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    NETWORK_FILE, Output, USER,
    plan::{Container, End, Plan},
    yaml::document,
};

/// The labels that every pod has, and that tells the pods apart.
const APPLICATION: &str = "app.kubernetes.io/name";
const NODE: &str = "app.kubernetes.io/instance";

const HEADING: &str = "# Made by `outernet deploy`. Give each network a namespace of its own.\n";

pub(super) fn files(
    Plan { containers, links, network_file, .. }: &Plan,
    image: &str,
) -> Vec<Output> {
    // A policy names a port, so that at each of its two pods it opens only that pod's own.
    let port_name = |end: &End, link: usize| {
        if end.is_shared { "links".into() } else { format!("link-{}", link + 1) }
    };
    let (mut ports, mut policies) = (vec![BTreeMap::new(); containers.len()], Vec::new());
    for (number, link) in links.iter().enumerate() {
        let mut opened = BTreeSet::new();
        for (end, tcp_port) in link.ends.iter().filter_map(|end| Some((end, end.tcp_port?))) {
            ports[end.container].insert(port_name(end, number), tcp_port);
            opened.insert(port_name(end, number));
        }
        let names = link.ends.each_ref().map(|end| &containers[end.container].name);
        let both = json!({ "matchLabels": { APPLICATION: "outernet" }, "matchExpressions": [{ "key": NODE, "operator": "In", "values": names }] });
        let opened: Vec<_> = opened.iter().map(|name| json!({ "port": name })).collect();
        policies.push(policy(
            &format!("link-{}", link.name),
            &both,
            &json!([{ "from": [{ "podSelector": both }], "ports": opened }]),
        ));
    }
    let network =
        object("v1", "ConfigMap", "outernet", json!({ "data": { "network.toml": network_file } }));
    let nothing_else =
        policy("outernet", &json!({ "matchLabels": { APPLICATION: "outernet" } }), &Value::Null);
    let nodes = containers
        .iter()
        .zip(&ports)
        .flat_map(|(container, ports)| [service(container), stateful_set(container, ports, image)]);
    let mut files = vec![Output::new(
        "outernet.yaml",
        documents([network, nothing_else].into_iter().chain(policies).chain(nodes)),
    )];

    let secret = |Container { name, certificates, .. }: &Container| {
        let files: BTreeMap<_, _> = certificates.iter().cloned().collect();
        (!files.is_empty()).then(|| {
            object("v1", "Secret", &format!("{name}-certs"), json!({ "stringData": files }))
        })
    };
    let secrets: Vec<_> = containers.iter().filter_map(secret).collect();
    files.extend((!secrets.is_empty()).then(|| Output {
        is_secret: true,
        ..Output::new("secrets.yaml", documents(secrets.into_iter()))
    }));
    files
}

fn documents(objects: impl Iterator<Item = Value>) -> String {
    objects.fold(HEADING.into(), |text, object| text + "---\n" + &document(&object))
}

fn object(version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = (version.into(), kind.into());
    fields["metadata"] = json!({ "name": name, "labels": { APPLICATION: "outernet" } });
    fields
}

fn policy(name: &str, pods: &Value, ingress: &Value) -> Value {
    let spec = json!({ "podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress });
    object("networking.k8s.io/v1", "NetworkPolicy", name, json!({ "spec": spec }))
}

fn labels(container: &Container) -> Value {
    json!({ APPLICATION: "outernet", NODE: container.name })
}

/// With no address of its own, its name leads straight to the pod.
fn service(container: &Container) -> Value {
    let spec = json!({ "clusterIP": "None", "publishNotReadyAddresses": true, "selector": labels(container) });
    object("v1", "Service", &container.name, json!({ "spec": spec }))
}

fn stateful_set(
    container @ Container { node, name, has_data, certificates, .. }: &Container,
    ports: &BTreeMap<String, u16>,
    image: &str,
) -> Value {
    let (has_tls, probe) = (
        !certificates.is_empty(),
        json!({ "exec": { "command": ["/outernet", "health"] }, "timeoutSeconds": 4 }),
    );
    let mount = |volume: &str| json!({ "name": volume, "mountPath": format!("/{volume}") });
    let ports: Vec<_> =
        ports.iter().map(|(name, port)| json!({ "name": name, "containerPort": port })).collect();
    let pod = json!({
        "automountServiceAccountToken": false,
        // A service called `outernet` would otherwise set variables that start as ours do.
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "seccompProfile": { "type": "RuntimeDefault" },
        },
        "containers": [{
            "name": "outernet",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["up", NETWORK_FILE, format!("--node={node}")],
            "env": [{ "name": "OUTERNET_ADMIN", "value": "127.0.0.1:7080" }],
            "ports": (!ports.is_empty()).then_some(ports),
            "readinessProbe": probe,
            "livenessProbe": probe,
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
            },
            "volumeMounts": [mount("config"), mount("tmp"), has_data.then(|| mount("data")), has_tls.then(|| mount("certs"))],
        }],
        "volumes": [
            { "name": "config", "configMap": { "name": "outernet" } },
            { "name": "tmp", "emptyDir": { "sizeLimit": "256Mi" } },
            has_tls.then(|| json!({ "name": "certs", "secret": { "secretName": format!("{name}-certs"), "defaultMode": 0o440 } })),
        ],
    });
    let claim = json!({ "metadata": { "name": "data" }, "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "16Gi" } } } });
    let spec = json!({
        "serviceName": name,
        "replicas": 1,
        "selector": { "matchLabels": labels(container) },
        "template": { "metadata": { "labels": labels(container) }, "spec": pod },
        "volumeClaimTemplates": has_data.then_some([claim]),
    });
    object("apps/v1", "StatefulSet", name, json!({ "spec": spec }))
}
