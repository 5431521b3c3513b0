//! A compose file: a service for each node, and a Docker network for each link.

use std::{collections::HashSet, path::Path};

use serde_json::{Map, json};

use super::{FILES_DIGEST, NETWORK_FILE, Output, USER, plan::Plan, yaml::document};

/// Docker's default address pools have room for about so many networks.
const MOST_NETWORKS: usize = 28;

const HEADING: &str = "\
# Made by `outernet deploy`. Each link is a Docker network of its own, so nodes that are not
# neighbours cannot reach each other. A door is a network that leads outside, which a container
# needs for publishing a port.

";

pub(super) fn files(plan: &mut Plan, image: &str) -> Vec<Output> {
    let Plan { containers, links, network_file, grace_seconds, .. } = &*plan;
    let (mut services, mut networks, mut volumes) = (Map::new(), Map::new(), Map::new());
    let (mut files, mut host_ports) =
        (vec![Output::new("config/network.toml", network_file.clone())], HashSet::new());
    let mut joined = vec![Map::new(); containers.len()];
    for link in links.iter() {
        networks.insert(link.name.clone(), json!({ "internal": true }));
        link.ends
            .iter()
            .for_each(|end| _ = joined[end.container].insert(link.name.clone(), json!({})));
    }
    for (container, mut joined) in containers.iter().zip(joined) {
        let name = &container.name;
        if let Some(door) = &container.door {
            networks.insert(door.clone(), json!({}));
            joined.insert(door.clone(), json!({ "aliases": [door] }));
        }
        // Nodes on different machines may have had the same port.
        let mut publish = |&(wanted, inside): &(u16, u16)| {
            let outside =
                (wanted..=u16::MAX).chain(1024..wanted).find(|port| host_ports.insert(*port))?;
            Some(format!("127.0.0.1:{outside}:{inside}"))
        };
        let ports: Vec<_> = container.published.iter().filter_map(&mut publish).collect();
        volumes.extend(container.has_data.then(|| (name.clone(), json!({}))));
        let folder = Path::new("keys").join(name);
        files.extend(container.certificates.iter().map(|(file, text)| Output {
            path: folder.join(file),
            text: text.clone(),
            is_secret: true,
        }));
        let service = json!({
            "image": image,
            "command": ["up", NETWORK_FILE, format!("--node={}", container.node)],
            "healthcheck": { "test": ["CMD", "/outernet", "health"], "interval": "5s", "timeout": "4s" },
            "environment": { "OUTERNET_ADMIN": "127.0.0.1:7080" },
            "network_mode": joined.is_empty().then_some("none"),
            "networks": (!joined.is_empty()).then_some(joined),
            "ports": (!ports.is_empty()).then_some(ports),
            "volumes": [
                "./config:/config:ro",
                container.has_data.then(|| format!("{name}:/data")),
                (!container.certificates.is_empty()).then(|| format!("./keys/{name}:/certs:ro")),
            ],
            "read_only": true,
            "tmpfs": [format!("/tmp:uid={USER},gid={USER},size=256m")],
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges:true"],
            "restart": "unless-stopped",
            "stop_grace_period": format!("{grace_seconds}s"),
            "labels": { FILES_DIGEST: plan.digest_for(container) },
        });
        services.insert(name.clone(), service);
    }
    if networks.len() > MOST_NETWORKS {
        plan.warnings.push(format!(
            "this needs {} networks, so Docker may need more `default-address-pools`",
            networks.len()
        ));
    }
    let sections = [("services", services), ("networks", networks), ("volumes", volumes)];
    let sections = sections.into_iter().filter(|(_, section)| !section.is_empty());
    let sections: Vec<_> =
        sections.map(|(key, section)| document(&json!({ key: section }))).collect();
    files.insert(0, Output::new("docker-compose.yml", format!("{HEADING}{}", sections.join("\n"))));
    files
}
