//! `--service`: a user, a home and a systemd unit for this machine's node in a fleet.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::{self, Path},
    process::{Command, Stdio},
};

use nix::unistd::{Gid, Uid, User, setegid, seteuid, setgroups};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use super::{Failure, home_option::lock, output};
use crate::{
    fleet::Home,
    network::is_file_of_home,
    text::{describe, printable},
};

/// Of the unit, its user and its group.
const NAME: &str = "outernet";

const UNIT: &str = include_str!("../../packaging/outernet.service");
const PACKAGED_UNIT: &str = "/lib/systemd/system/outernet.service";
const OWN_UNIT: &str = "/etc/systemd/system/outernet.service";
const HOME_SETTINGS: &str = "/etc/systemd/system/outernet.service.d/home.conf";

/// Where systemd looks for the program, in its order.
const PROGRAMS: [&str; 2] = ["/usr/local/bin/outernet", "/usr/bin/outernet"];

/// The unit's sandbox hides these.
const HIDDEN: [&str; 5] = ["/home", "/root", "/run/user", "/tmp", "/var/tmp"];

/// Has `set_up` put a node into the `home`, as the service's user, and then starts the service.
pub(super) fn install(
    home: Home,
    set_up: impl FnOnce(&Home) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let home = check(&home)?;
    run(
        "systemd-sysusers",
        &["--inline", &format!("u {NAME} - \"Outernet node\" /var/lib/outernet")],
    )?;
    let user = User::from_name(NAME).ok().flatten();
    let user = user.ok_or_else(|| Failure::Negative(format!("the user {NAME} was not made")))?;
    if home.path().metadata().is_ok_and(|folder| folder.uid() != user.uid.as_raw()) {
        // No node may be running there.
        drop(lock(&home)?);
    }
    hand_over(&home, &user)
        .map_err(|error| failed(&format!("give {} to {NAME}", home.shown()), &error))?;

    // One that runs holds the home's lock. It is started again whatever becomes of `set_up`.
    let was_running = run("systemctl", &["is-active", "--quiet", NAME]).is_ok();
    if was_running {
        run("systemctl", &["stop", NAME])?;
    }
    let set = as_user(&user, || {
        set_up(&home)?;
        Ok(home.share_with_group()?)
    });
    if set.is_err() && was_running {
        run("systemctl", &["start", NAME])?;
    }
    set?;

    write_unit(&home).map_err(|error| failed("install the unit", &error))?;
    run("systemctl", &["daemon-reload"])?;
    run("systemctl", &["enable", "--now", NAME])?;
    output::result(format!(
        "The service {NAME} runs the node, now and after each boot. `journalctl -u {NAME}` shows its log.\n\
         To use the commands without sudo, join its group and log in again: sudo usermod -aG {NAME} $USER\n"
    ))
}

/// Gives the home with its whole path.
fn check(home: &Home) -> Result<Home, Failure> {
    if !Uid::effective().is_root() {
        return Err(Failure::BadInput("--service installs a unit, so run it with sudo".into()));
    }
    if !Path::new("/run/systemd/system").exists() {
        return Err(Failure::BadInput(
            "--service needs systemd, which does not run here; have your own init system run `outernet up`".into(),
        ));
    }
    let path = fs::canonicalize(home.path()).or_else(|_| path::absolute(home.path()))?;
    let is_plain = |text: &str| {
        !text.contains("..")
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
    };
    if !path.to_str().is_some_and(is_plain) || HIDDEN.iter().any(|hidden| path.starts_with(hidden))
    {
        return Err(Failure::BadInput(format!(
            "the service cannot use the home {}; name a path of letters, digits and . _ - / outside {}",
            home.shown(),
            HIDDEN.join(", ")
        )));
    }
    let is_empty = fs::read_dir(&path)
        .map_or(true, |entries| entries.flatten().all(|entry| is_file_of_home(&entry.file_name())));
    let is_own = |user: User| path.metadata().is_ok_and(|folder| folder.uid() == user.uid.as_raw());
    let is_home = home.has_node()? || User::from_name(NAME).ok().flatten().is_some_and(is_own);
    if !is_empty && !is_home && path != Home::of_machine().path() {
        return Err(Failure::BadInput(format!(
            "{} has other files, which the service's user would get; name a new folder",
            home.shown()
        )));
    }
    Ok(Home::at(path))
}

/// The folder itself goes last, so that the user cannot swap anything in it meanwhile.
fn hand_over(home: &Home, user: &User) -> io::Result<()> {
    fs::create_dir_all(home.path())?;
    if home.path().metadata()?.uid() == user.uid.as_raw() {
        return Ok(());
    }
    for entry in WalkDir::new(home.path()).contents_first(true) {
        lchown(entry?.path(), Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
    }
    Ok(())
}

/// Root writes nothing in the home, where the service's programs could have left a link.
fn as_user(user: &User, work: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    let cannot = |error: nix::Error| failed(&format!("act as the user {NAME}"), &error.into());
    setgroups(&[])
        .and_then(|()| setegid(user.gid))
        .and_then(|()| seteuid(user.uid))
        .map_err(cannot)?;
    let done = work();
    seteuid(Uid::current()).and_then(|()| setegid(Gid::current())).map_err(cannot)?;
    done
}

fn write_unit(home: &Home) -> io::Result<()> {
    let program = env::current_exe()?;
    if !PROGRAMS.iter().any(|known| program == Path::new(known)) {
        replace(PROGRAMS[0], &fs::read(program)?, 0o755)?;
    }
    if !Path::new(PACKAGED_UNIT).exists() {
        replace(OWN_UNIT, UNIT.as_bytes(), 0o644)?;
    }
    let path = home.path().display();
    let settings = format!(
        "# `outernet --service` writes this file.\n[Unit]\nRequiresMountsFor={path}/store\n\n\
         [Service]\nEnvironment=OUTERNET_HOME={path}\nReadWritePaths={path}\n"
    );
    replace(HOME_SETTINGS, settings.as_bytes(), 0o644)
}

fn replace(path: &str, bytes: &[u8], mode: u32) -> io::Result<()> {
    let folder = Path::new(path).parent().expect("each is a whole path");
    fs::create_dir_all(folder)?;
    let draft = NamedTempFile::new_in(folder)?;
    fs::write(&draft, bytes)?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

fn run(program: &str, arguments: &[&str]) -> Result<(), Failure> {
    let command = format!("{program} {}", arguments.join(" "));
    let ended = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let ended = ended.map_err(|error| failed(&format!("run {program}"), &error))?;
    if ended.status.success() {
        return Ok(());
    }
    Err(Failure::Negative(format!(
        "`{command}` has failed: {}",
        printable(ended.stderr.trim_ascii(), 1000)
    )))
}

fn failed(what: &str, error: &io::Error) -> Failure {
    Failure::Negative(format!("cannot {what}: {}", describe(error)))
}
