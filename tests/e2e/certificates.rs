//! Certificates that are missing, wrong or made by another tool.

use std::{
    fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
};

use crate::{
    expiry::{DAY, authority_until, in_seconds},
    security::{TLS, certified, spoil},
    support::{BINARY, Lab, Process, chain, eventually, finish, in_repository},
};

/// `check` with these flags ends with `status`, and prints all of `words`.
#[track_caller]
pub(crate) fn check(lab: &Lab, flags: &str, status: i32, words: &[&str]) {
    let report = lab.run(&format!("outernet check net.toml {flags}")).exits(status);
    assert!(words.iter().all(|word| report.contains(word)), "{words:?} are not all in:\n{report}");
}

#[track_caller]
pub(crate) fn carries_a_message(lab: &Lab) {
    lab.session(0, "B").ask("DATA\nhello.\n", &["100"]);
}

/// A's answer to a session for B starts with `reason`.
#[track_caller]
pub(crate) fn is_refused(lab: &Lab, reason: &str) {
    lab.connect(0).ask("VIA:\nTO:B\n", &["100", &format!("400 A:2 -- TLS: {reason}*")]);
}

pub(crate) fn observed(lab: &Lab) -> Process {
    lab.start("exec outernet up net.toml --admin @80")
}

#[test]
fn check_finds_each_fault_and_calls_it_an_error_only_where_the_node_runs() {
    let lab = certified(3, TLS);
    check(&lab, "", 0, &["0 errors, 0 warnings"]);
    lab.run("outernet check net.toml --node Z").fails(2, &["there is no node `Z`"]);
    lab.run("cp -r certs good").exits(0);
    let restore = || lab.run("rm -r certs; cp -r good certs").exits(0);
    let damaged = "printf -- '-----BEGIN CERTIFICATE-----\\nAAAA\\n-----END CERTIFICATE-----\\n'";
    for (fault, words) in [
        ("echo junk > certs/B.crt", "B.crt: cannot be used: it holds no certificate"),
        (&format!("{damaged} > certs/B.crt"), "B.crt: cannot be used: it is damaged"),
        ("rm certs/B.crt", "is missing"),
        ("another node", "B.crt is for another node's name, not B.outernet"),
        ("another authority", "B.crt is from another authority"),
        ("expired", "B.crt expired on 2020-01-01T00:00:00Z"),
    ] {
        if fault.contains("certs/") {
            _ = lab.run(fault).exits(0)
        } else {
            spoil(&lab, "B", fault)
        }
        check(&lab, "", 1, &[words, "1 error, 0 warnings"]);
        check(&lab, "--node A --node C", 0, &["0 errors, 0 warnings"]);
        lab.run("rm certs/B.key").exits(0);
        check(&lab, "", 0, &[words, "0 errors"]);
        check(&lab, "--node B", 1, &[words]);
        restore();
    }
    for (fault, words) in [
        ("echo junk > certs/B.key", "B.key: cannot be used: it holds no private key"),
        ("cp certs/A.key certs/B.key", "B.key: cannot be used: it does not fit B.crt"),
        ("echo junk > certs/outernet-ca.crt", "ca.crt: cannot be used: it holds no certificate"),
        (&format!("{damaged} >> certs/outernet-ca.crt"), "ca.crt: cannot be used: it is damaged"),
        ("rm certs/outernet-ca.crt", "ca.crt: cannot be used: it is missing"),
    ] {
        lab.run(fault).exits(0);
        check(&lab, "", 1, &[words, "1 error, 0 warnings"]);
        restore();
    }
}

#[test]
fn check_passes_on_a_machine_with_one_key_or_none() {
    // LONE has no link, which is one warning throughout.
    let lab = Lab::chain(3, &format!("{TLS}\nnodes.LONE.address = \"@40\""));
    check(&lab, "", 0, &["outernet-ca.crt", "`outernet certs` makes", "0 errors, 2 warnings"]);
    check(&lab, "--node A", 1, &["outernet-ca.crt", "1 error"]);
    check(&lab, "--node LONE", 0, &["partition", "0 errors, 1 warning"]);
    lab.run("outernet certs net.toml; rm certs/[BC].* certs/LONE.* certs/outernet-ca.key").exits(0);
    check(&lab, "", 0, &["the certificate of B, C is missing", "--node", "0 errors, 2 warnings"]);
    check(&lab, "--node A", 0, &["partition", "0 errors, 1 warning"]);
    lab.run("rm certs/A.key").exits(0);
    check(&lab, "", 0, &["the key of A is missing", "0 errors, 3 warnings"]);
    check(&lab, "--node A", 1, &["A.key: cannot be used: it is missing"]);
}

#[test]
fn a_reload_keeps_a_good_certificate_and_every_failed_one_is_counted() {
    let lab = certified(3, TLS);
    lab.run("cp -r certs good; cp net.toml good").exits(0);
    let nodes = observed(&lab);
    let mut reloads = 0;
    let mut fails = |words: &str| {
        assert_eq!(lab.metric("reload_failures_total"), reloads);
        reloads += 1;
        let log = nodes.try_reload(reloads).unwrap_err();
        let last = log.rsplit("not reloaded").next().unwrap();
        assert!(last.contains(words) && !log.contains("will refuse"), "{log}");
        eventually("it is counted", || lab.metric("reload_failures_total") == reloads);
        lab.run("cp good/* certs; cp good/net.toml .").exits(0);
    };
    for flaw in ["another node", "another authority", "expired"] {
        spoil(&lab, "B", flaw);
        fails("B keeps its good certificate, because");
    }
    lab.write("certs/outernet-ca.crt", authority_until(&lab, in_seconds(-DAY)));
    fails("an authority that expired");
    lab.write("certs/B.key", "junk");
    fails("no private key");
    lab.write("net.toml", "junk");
    fails("net.toml:1");
    lab.run("rm net.toml").exits(0);
    fails("cannot be read");
    lab.set_network(&chain(3, &format!("{TLS}\nnodes.D.address = \"@80\"")));
    fails("cannot listen");

    carries_a_message(&lab);
    nodes.reload(reloads + 1);
    assert_eq!(lab.metric("reload_failures_total"), reloads);
}

#[test]
fn a_refusal_says_who_refused_whom() {
    for (flawed, flaw, at_a, at_b) in [
        (
            "A",
            "expired",
            "B refused A's certificate, which expired on 2020-01-01",
            "B refused A's certificate, which expired on 2020-01-01T00:00:00Z (B's clock says 2",
        ),
        (
            "A",
            "another node",
            "B refused A's certificate, and may expect another node's",
            "B refused A's certificate, which is for another node's name",
        ),
        (
            "B",
            "another authority",
            "A refused B's certificate, which is from another authority",
            "A refused B's certificate as from another authority",
        ),
    ] {
        let lab = certified(3, TLS);
        spoil(&lab, flawed, flaw);
        let (_near, far) = (lab.up_node("A"), lab.up_node("B"));
        is_refused(&lab, at_a);
        far.log.wait_for(at_b);
    }
}

#[test]
fn the_manuals_steps_roll_over_to_a_new_authority_one_node_at_a_time() {
    let page = fs::read_to_string(in_repository("docs/security.md")).unwrap();
    let section = page.split("### Rolling over").nth(1).unwrap();
    let script = section.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let lab = certified(2, TLS);
    let (nodes, old) =
        (["A", "B"].map(|node| lab.up_node(node)), lab.read("certs/outernet-ca.crt"));
    let steps: Vec<_> = script.split("\n\n").collect();
    assert_eq!(steps.len(), 3);
    let mut sessions = Vec::new();
    for (done, step) in steps.into_iter().enumerate() {
        lab.run(&format!("set -e\n{step}")).exits(0);
        check(&lab, "", 0, &["0 errors, 0 warnings"]);
        for node in &nodes {
            node.reload(done + 1);
            // The earlier sessions stay open, so this one needs a handshake of its own.
            sessions.push(lab.session(0, "B"));
            sessions.last_mut().unwrap().ask("DATA\nhello.\n", &["100"]);
        }
    }
    assert!(!lab.read("certs/outernet-ca.crt").contains(&old));
}

#[test]
fn certs_signs_with_the_authority_that_its_key_fits() {
    let lab = certified(2, TLS);
    lab.run("mkdir new; cp net.toml new; outernet certs new/net.toml; rm certs/B.crt").exits(0);
    lab.run("cp new/certs/outernet-ca.key certs; outernet certs net.toml")
        .fails(2, &["outernet-ca.key", "it fits no certificate in outernet-ca.crt"]);
    lab.run("cat new/certs/outernet-ca.crt >> certs/outernet-ca.crt; outernet certs net.toml")
        .exits(0);
    lab.run("openssl verify -CAfile new/certs/outernet-ca.crt certs/B.crt").exits(0);
    let _nodes = lab.up();
    carries_a_message(&lab);
}

/// A lab whose authority openssl has made, with the key that `make_key` prints.
fn with_own_authority(make_key: &str, flags: &str) -> Lab {
    let lab = Lab::chain(2, TLS);
    lab.run(&format!(
        "mkdir certs; cd certs; openssl {make_key} > outernet-ca.key && \
         openssl req -x509 -days 900 -key outernet-ca.key -out outernet-ca.crt {flags}"
    ))
    .exits(0);
    lab
}

const P256: &str = "ecparam -genkey -name prime256v1";

#[test]
fn an_authority_from_openssl_works_whatever_its_key_and_subject() {
    for (make_key, flags) in [
        (P256, "-subj /CN=lab"),
        ("ecparam -genkey -noout -name secp384r1", "-subj /CN=lab"),
        ("genrsa -traditional 2048", "-subj /CN=lab"),
        ("genrsa 3072", "-subj /CN=lab"),
        ("genrsa 4096", "-subj /CN=lab"),
        ("genpkey -algorithm ed25519", "-subj /CN=lab"),
        (P256, "-subj /DC=org/DC=example/OU=a/OU=b/CN=lab"),
        (P256, "-utf8 -multivalue-rdn -subj /O=Blåbær+OU=net/emailAddress=a@example.org"),
        // With no extensions.
        (P256, "-subj /CN=lab -config /dev/null"),
    ] {
        let lab = with_own_authority(make_key, flags);
        let made = lab.run(&format!("openssl {make_key} > certs/B.key; outernet certs net.toml"));
        assert_eq!((made.status, &*made.log), (Some(0), ""), "{make_key} {flags}");
        lab.run("openssl verify -CAfile certs/outernet-ca.crt certs/A.crt certs/B.crt").exits(0);
        check(&lab, "", 0, &["0 errors, 0 warnings"]);
        let _nodes = lab.up();
        carries_a_message(&lab);
    }
}

#[test]
fn a_key_that_cannot_be_used_gets_its_cause() {
    for (make_key, cause) in [
        ("ecparam -genkey -name secp256k1", "not a key of a supported kind"),
        ("genrsa 1024", "not a key of a supported kind"),
        ("genrsa 2560", "RSA of 2048, 3072 or 4096 bits"),
        ("genrsa -3 2048", "an exponent of at least 65537"),
        ("genrsa -primes 3 2048", "two primes"),
        ("ecparam -genkey -name prime256v1 | openssl ec -conv_form compressed", "uncompressed"),
        ("ecparam -genkey -name prime256v1 | openssl ec -no_public", "public point"),
        ("genpkey -algorithm ed25519 -aes128 -pass pass:word", "it has a passphrase"),
        ("genrsa -traditional -aes128 -passout pass:word 2048", "it has a passphrase"),
    ] {
        let lab = certified(2, TLS);
        lab.run(&format!("openssl {make_key} | tee certs/A.key > certs/outernet-ca.key")).exits(0);
        lab.run("outernet up net.toml").fails(2, &["A.key", cause]);
        lab.run("rm certs/B.crt; outernet certs net.toml").fails(2, &["outernet-ca.key", cause]);
    }
}

#[test]
fn a_node_certificate_from_openssl_works_or_gets_its_cause() {
    let lab = with_own_authority(P256, "-subj /CN=lab");
    lab.run("outernet certs net.toml").exits(0);
    let sign = |extensions: &str, flags: &str| {
        lab.write("extensions", extensions);
        lab.run(&format!(
            "cd certs; openssl req -new -key B.key -subj /CN=B.outernet | openssl x509 -req \
             -days 90 -CA outernet-ca.crt -CAkey outernet-ca.key -set_serial 7 -out B.crt \
             -extfile ../extensions {flags}"
        ))
        .exits(0);
    };
    let name = "subjectAltName = DNS:B.outernet\n";
    for (extensions, flags, cause) in [
        ("keyUsage = digitalSignature", "", "B.crt lacks the subjectAltName DNS:B.outernet"),
        (&format!("{name}extendedKeyUsage = clientAuth"), "", "both server and client use"),
        (&format!("{name}extendedKeyUsage = serverAuth"), "", "both server and client use"),
        (&format!("{name}basicConstraints = CA:TRUE"), "", "marked as an authority's"),
        (name, "-sha1", "such as SHA-1"),
    ] {
        sign(extensions, flags);
        check(&lab, "", 1, &[cause]);
    }
    sign(name, "");
    let nodes = lab.up();
    carries_a_message(&lab);
    drop(nodes);

    lab.write("certs/B.crt", VERSION_1);
    let words = ["B.crt: cannot be used: it is an X.509 version 1", "DNS:B.outernet"];
    check(&lab, "", 1, &words);
    lab.run("outernet up net.toml").fails(2, &words);
}

/// From `openssl x509 -req` with no extensions. OpenSSL 3.2 and later write version 3 there.
const VERSION_1: &str = "\
-----BEGIN CERTIFICATE-----
MIIBEzCBugIBATAKBggqhkjOPQQDAjAVMRMwEQYDVQQDDApCLm91dGVybmV0MCAX
DTI2MTIyNTExMjU0NloYDzIxMjYxMjAxMTEyNTQ2WjAVMRMwEQYDVQQDDApCLm91
dGVybmV0MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEbDAFDqXQeaJlAvG5TmX5
XekOKEZgxc45ZzGOBnJes0Izr4bUKA32xxSEPXcFliWMFizgJZ47WpJczGaRPwyA
BDAKBggqhkjOPQQDAgNIADBFAiEA1Bic3yhnIItQ4HjxvTzQ9vDtjQXyNi9L37F9
TmxJ5O8CIES5hZACU3BI/QhAa6WLGGKi0+2inHZ3wpOhp/R9R9r5
-----END CERTIFICATE-----
";

#[test]
fn keys_that_root_makes_suit_the_folders_owner_and_an_unreadable_one_says_what_to_do() {
    const SERVICE: u32 = 64_123;
    let lab = certified(2, TLS);
    let is_root = rustix::process::geteuid().is_root();
    // The binary's own folder may be closed to other users.
    lab.run(&format!("cp '{BINARY}' .; chmod a+rX . outernet net.toml certs certs/*.crt")).exits(0);
    let as_service = |arguments: &str| {
        let mut command = lab.shell(&format!("exec ./outernet {arguments}"));
        if is_root {
            command.uid(SERVICE).gid(SERVICE);
        }
        finish(command)
    };
    lab.run("chmod 0 certs/A.key").exits(0);
    as_service("up net.toml").fails(2, &["A.key: cannot be used: permission denied", "`chown "]);
    assert!(as_service("check net.toml").exits(0).contains("permission denied"));
    as_service("check net.toml --node A").exits(1);
    lab.run("chmod 0 certs").exits(0);
    as_service("up net.toml").fails(2, &["certs` as root"]);
    lab.run("chmod 700 certs; rm -f certs/*").exits(0);

    if is_root {
        lab.run(&format!("chown {SERVICE}:{SERVICE} certs; umask 77; outernet certs net.toml"))
            .exits(0);
        let owner = |name| fs::metadata(lab.path(name)).map(|file| (file.uid(), file.gid()));
        assert_eq!(owner("certs/A.key").unwrap(), (SERVICE, SERVICE));
        assert_eq!(owner("certs/outernet-ca.key").unwrap().0, 0);
        assert!(as_service("check net.toml --node A --node B").exits(0).contains(" 0 warnings"));
    }
}
