//! Manifests: a StatefulSet, a Service and a NetworkPolicy for each node, and a claim for its data.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::{ByteSize, GIB};
use serde_json::{Value, json};

use super::{
    FILES_DIGEST, NETWORK_FILE, Output, USER,
    plan::{Container, Link, Plan},
    yaml::document,
};

/// The labels that every pod has, and that tells the pods apart.
const APPLICATION: &str = "app.kubernetes.io/name";
const NODE: &str = "app.kubernetes.io/instance";

const HEADING: &str = "# Made by `outernet deploy`. Give each network a namespace of its own.\n";

/// It removes what an earlier deployment has left, but for the claims.
const APPLY: &str = "kubectl apply -f . --prune -l app.kubernetes.io/name=outernet \
    --prune-allowlist=apps/v1/StatefulSet --prune-allowlist=core/v1/Service \
    --prune-allowlist=core/v1/Secret --prune-allowlist=networking.k8s.io/v1/NetworkPolicy";

/// The command that applies the manifests, or why none can.
pub(super) fn command(plan: &mut Plan) -> Result<&'static str, String> {
    const LARGEST_CONFIG_MAP: ByteSize = ByteSize::mib(1);
    /// `kubectl apply` keeps a copy of each object in an annotation of at most 256 KiB.
    const LARGEST_COPY: usize = 255 * 1024;
    let size = ByteSize(plan.network_file.len() as u64);
    if size > LARGEST_CONFIG_MAP {
        return Err(format!(
            "cannot be deployed: it would have {size}, and a ConfigMap holds {LARGEST_CONFIG_MAP}"
        ));
    }
    if Value::from(plan.network_file.as_str()).to_string().len() <= LARGEST_COPY {
        return Ok(APPLY);
    }
    plan.warnings.push(
        "the file is too large for --prune, so delete the objects of a removed node yourself"
            .into(),
    );
    Ok("kubectl apply --server-side --force-conflicts -f .")
}

pub(super) fn files(plan: &Plan, image: &str) -> Vec<Output> {
    let Plan { containers, links, network_file, .. } = plan;
    // By node: each neighbour that dials it, and the port for that.
    let mut callers = vec![Vec::new(); containers.len()];
    for Link { ends: [one, other], .. } in links {
        for (near, far) in [(one, other), (other, one)] {
            callers[near.container]
                .extend(near.tcp_port.map(|port| (&containers[far.container], port)));
        }
    }
    let network =
        object("v1", "ConfigMap", "outernet", json!({ "data": { "network.toml": network_file } }));
    let nothing_else =
        policy("outernet", &json!({ "matchLabels": { APPLICATION: "outernet" } }), &Value::Null);
    let nodes = containers.iter().zip(&callers).flat_map(|(container, callers)| {
        let claim = container.has_data.then(|| claim(container, plan.queue));
        let workload = [service(container), stateful_set(plan, container, callers, image)];
        [node_policy(container, callers)].into_iter().chain(claim).chain(workload)
    });
    let mut files = vec![Output::new(
        "outernet.yaml",
        documents([network, nothing_else].into_iter().chain(nodes)),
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

/// A link that is removed leaves no policy of its own behind.
fn node_policy(container: &Container, callers: &[(&Container, u16)]) -> Value {
    let rule = |(caller, port): &(&Container, u16)| json!({ "from": [{ "podSelector": { "matchLabels": labels(caller) } }], "ports": [{ "port": port }] });
    let rules = if callers.is_empty() { Value::Null } else { callers.iter().map(rule).collect() };
    policy(&format!("to-{}", container.name), &json!({ "matchLabels": labels(container) }), &rules)
}

/// The name that a StatefulSet's own template would give it.
fn claim_name(container: &Container) -> String {
    format!("data-{}-0", container.name)
}

/// It is an object of its own, since a StatefulSet's templates can never change. It has room for a
/// full queue, with its database's overhead, and for an inbox.
fn claim(container: &Container, queue: u64) -> Value {
    let gib = (queue.div_ceil(GIB) * 3 / 2 + 1).max(16);
    let spec = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": format!("{gib}Gi") } } });
    object("v1", "PersistentVolumeClaim", &claim_name(container), json!({ "spec": spec }))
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
    plan: &Plan,
    container @ Container { node, name, has_data, certificates, .. }: &Container,
    callers: &[(&Container, u16)],
    image: &str,
) -> Value {
    let (has_tls, probe) = (
        !certificates.is_empty(),
        json!({ "exec": { "command": ["/outernet", "health"] }, "timeoutSeconds": 4 }),
    );
    let mount = |volume: &str| json!({ "name": volume, "mountPath": format!("/{volume}") });
    let ports: BTreeSet<_> = callers.iter().map(|(_, port)| port).collect();
    let ports: Vec<_> = ports.iter().map(|port| json!({ "containerPort": port })).collect();
    // A large file or store may take minutes to load.
    let mut startup = probe.clone();
    startup["periodSeconds"] = 2.into();
    startup["failureThreshold"] = 300.into();
    let pod = json!({
        "automountServiceAccountToken": false,
        // A service called `outernet` would otherwise set variables that start as ours do.
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": plan.grace_seconds,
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
            "startupProbe": startup,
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
            // On a disk the limit would evict the pod some time later, and not fail a write.
            { "name": "tmp", "emptyDir": { "medium": "Memory", "sizeLimit": "256Mi" } },
            has_data.then(|| json!({ "name": "data", "persistentVolumeClaim": { "claimName": claim_name(container) } })),
            has_tls.then(|| json!({ "name": "certs", "secret": { "secretName": format!("{name}-certs"), "defaultMode": 0o440 } })),
        ],
    });
    let annotations = json!({ FILES_DIGEST: plan.digest_for(container) });
    let spec = json!({
        "serviceName": name,
        "replicas": 1,
        "selector": { "matchLabels": labels(container) },
        "template": { "metadata": { "labels": labels(container), "annotations": annotations }, "spec": pod },
    });
    object("apps/v1", "StatefulSet", name, json!({ "spec": spec }))
}
