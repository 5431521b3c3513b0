//! The dates of certificates and authorities, and clocks that disagree with them.

use std::{
    io::{Read, Write},
    net::TcpListener,
    sync::Arc,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
    time_provider::TimeProvider,
};

use crate::{
    certificates::{carries_a_message, check, is_refused, observed},
    security::{TLS, certified},
    support::{Lab, chain},
};

pub(crate) const DAY: i64 = 24 * 3600;

pub(crate) fn in_seconds(seconds: i64) -> SystemTime {
    let now = UnixTime::now().as_secs().saturating_add_signed(seconds);
    UNIX_EPOCH + Duration::from_secs(now)
}

fn key_of(lab: &Lab, owner: &str) -> KeyPair {
    KeyPair::from_pem(&lab.read(&format!("certs/{owner}.key"))).unwrap()
}

/// Signs `node`'s key again, to be valid until `end`.
pub(crate) fn reissue(lab: &Lab, node: &str, end: SystemTime) {
    let authority = lab.read("certs/outernet-ca.crt");
    let issuer = Issuer::from_ca_cert_pem(&authority, key_of(lab, "outernet-ca")).unwrap();
    let mut params = CertificateParams::new([format!("{node}.outernet")]).unwrap();
    params.not_after = end.into();
    let signed = params.signed_by(&key_of(lab, node), &issuer).unwrap();
    lab.write(&format!("certs/{node}.crt"), signed.pem());
}

/// The lab's authority, with the same name and key, but valid until `end`.
pub(crate) fn authority_until(lab: &Lab, end: SystemTime) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Outernet authority");
    (params.is_ca, params.not_after) = (IsCa::Ca(BasicConstraints::Unconstrained), end.into());
    params.self_signed(&key_of(lab, "outernet-ca")).unwrap().pem()
}

#[test]
fn the_last_30_days_get_a_warning_in_check_up_and_the_metrics() {
    let lab = certified(2, TLS);
    let end = in_seconds(29 * DAY);
    reissue(&lab, "A", end);
    reissue(&lab, "B", in_seconds(31 * DAY));
    let warning = format!("A.crt expires on {}, within 29 days", humantime::format_rfc3339(end));
    check(&lab, "", 0, &[&warning, "0 errors, 1 warning"]);
    let nodes = observed(&lab);
    let log = nodes.log.wait_for(&warning);
    assert!(!log.contains("B.crt"), "{log}");
    let expiring = || {
        [("node", "A"), ("node", "B"), ("authority", "A")].map(|(kind, node)| {
            lab.metric(&format!("certificate_expiring{{certificate=\"{kind}\",node=\"{node}\"}}"))
        })
    };
    assert_eq!(expiring(), [1, 0, 0]);
    assert_eq!(
        lab.metric(r#"certificate_expiry_timestamp_seconds{certificate="node",node="A"}"#) as u64,
        end.duration_since(UNIX_EPOCH).unwrap().as_secs()
    );

    lab.run("rm certs/A.crt; outernet certs net.toml").exits(0);
    lab.write("certs/outernet-ca.crt", authority_until(&lab, in_seconds(10 * DAY)));
    let warning = "the authority `CN=Outernet authority` in";
    check(&lab, "", 0, &[warning, "within 10 days", "0 errors, 1 warning"]);
    assert!(nodes.reload(1).contains(warning));
    assert_eq!(expiring(), [0, 0, 1]);

    lab.set_network(&chain(2, ""));
    nodes.reload(2);
    assert!(!lab.get("/metrics").contains("certificate"));
}

#[test]
fn a_running_node_notices_a_coming_expiry_and_an_authority_that_runs_out() {
    let lab = certified(2, TLS);
    reissue(&lab, "A", in_seconds(30 * DAY + 3));
    lab.write("certs/outernet-ca.crt", authority_until(&lab, in_seconds(4)));
    let nodes = observed(&lab);
    nodes.log.wait_for("A.crt expires on");
    assert_eq!(lab.metric(r#"certificate_expiring{certificate="node",node="A"}"#), 1);
    nodes.log.wait_for("B.crt is from an authority that expired on");
    is_refused(&lab, "A refused B's certificate, which is from an authority that expired on");
    // With no good certificate to keep, the rest of the file can still be changed.
    nodes.reload(1);
}

#[derive(Debug)]
struct DaysBehind;

impl TimeProvider for DaysBehind {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(in_seconds(-5 * DAY).duration_since(UNIX_EPOCH).ok()?))
    }
}

#[test]
fn a_peer_whose_clock_is_days_behind_is_named_as_the_cause() {
    let lab = certified(2, TLS);
    // The test plays B, whose own certificate has been valid for years.
    reissue(&lab, "B", in_seconds(100 * DAY));
    let node = lab.up_node("A");
    let cause = "B refused A's certificate for its dates, but by A's clock it is valid";

    #[expect(deprecated, reason = "it takes the provider that the node uses")]
    let provider: Arc<CryptoProvider> = rustls::crypto::ring::default_provider().into();
    let certificate = |name| CertificateDer::from_pem_file(lab.path(name)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("certs/outernet-ca.crt")).unwrap();

    let client = ClientConfig::builder_with_details(provider.clone(), Arc::new(DaysBehind))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots.clone())
        .with_no_client_auth();
    let client = ClientConnection::new(client.into(), "A.outernet".try_into().unwrap()).unwrap();
    let mut dialled = StreamOwned::new(client, lab.connect(2).0.into_inner());
    dialled.write_all(b"VIA:\n").unwrap_err();
    assert!(node.log.wait_for("check B's clock").contains(cause));

    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(lab.path("certs/B.key")).unwrap();
    let server = ServerConfig::builder_with_details(provider, Arc::new(DaysBehind))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![certificate("certs/B.crt")], key);
    let (server, far) = (Arc::new(server.unwrap()), TcpListener::bind(lab.address(11)).unwrap());
    // A dials for its control connection too, and either dial may come first.
    thread::spawn(move || {
        for socket in far.incoming().flatten() {
            let connection = ServerConnection::new(server.clone()).unwrap();
            _ = StreamOwned::new(connection, socket).read_exact(&mut [0]);
        }
    });
    let mut sender = lab.connect(0);
    sender.ask("VIA:\nTO:B\n", &["100"]);
    sender.hear(&[&format!("400 A:2 -- TLS: {cause}*")]);
}

#[test]
fn an_expired_authority_vouches_for_nobody_even_beside_a_current_one() {
    let lab = certified(2, TLS);
    let expired = authority_until(&lab, in_seconds(-DAY));
    lab.run("mkdir new; cp net.toml new; outernet certs new/net.toml; cp -r certs old").exits(0);
    lab.write("certs/outernet-ca.crt", &expired);
    check(&lab, "", 1, &["A.crt is from an authority that expired on", "3 errors"]);
    lab.run("rm certs/B.crt; outernet certs net.toml").fails(2, &["the authority expired on"]);

    let current = lab.read("new/certs/outernet-ca.crt");
    for (stale, other, reason) in [
        ("A", "B", "B refused A's certificate, perhaps for an expired authority"),
        ("B", "A", "A refused B's certificate, which is from an authority that expired"),
    ] {
        lab.run(&format!("cp old/{stale}.* new/certs/{other}.* certs")).exits(0);
        for both in [format!("{expired}{current}"), format!("{current}{expired}")] {
            lab.write("certs/outernet-ca.crt", both);
            check(&lab, "", 1, &["an authority that expired", "1 error, 1 warning"]);
            let nodes = lab.up();
            is_refused(&lab, reason);
            nodes.log.wait_for(&format!(
                "{other} refused {stale}'s certificate, which is from an authority that expired"
            ));
        }
    }
    lab.run("cp new/certs/[AB].* certs").exits(0);
    check(&lab, "", 0, &["expired on", "0 errors, 1 warning"]);
    let _nodes = lab.up();
    carries_a_message(&lab);
}
