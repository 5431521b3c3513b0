//! File systems of a test's own. They need root or sudo.

use super::Lab;

/// A file system that is mounted on a folder of the lab until this is dropped.
pub(crate) struct Mounted<'a> {
    lab: &'a Lab,
    unmount: String,
}

impl<'a> Mounted<'a> {
    /// One in an image, on the folder `in`. Both commands get the loop device as `$1`.
    pub(crate) fn new(lab: &'a Lab, make: &str, mount: &str) -> Self {
        let mounted =
            Self { lab, unmount: "umount --lazy in; losetup --detach $(cat device)".into() };
        lab.run("truncate -s 64M image; mkdir in").exits(0);
        let script =
            format!("set -e -- $(losetup --find --show image); echo $1 > device; {make}; {mount}");
        assert!(mounted.as_root(&script));
        mounted
    }

    /// Runs `mount` with these `arguments` and `folder`, which it makes.
    pub(crate) fn on(lab: &'a Lab, folder: &str, arguments: &str) -> Self {
        let mounted = Self { lab, unmount: format!("umount --lazy {folder}") };
        lab.run(&format!("mkdir -p {folder}")).exits(0);
        assert!(mounted.as_root(&format!("mount {arguments} {folder}")));
        mounted
    }

    pub(crate) fn as_root(&self, script: &str) -> bool {
        let command = format!("$([ $(id -u) = 0 ] || echo sudo) sh -c '{script}' >&2");
        self.lab.shell(&command).status().unwrap().success()
    }

    pub(crate) fn fsfreeze(&self, flag: &str) -> bool {
        self.as_root(&format!("mountpoint -q in && fsfreeze {flag} in"))
    }
}

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        self.as_root(&self.unmount);
    }
}
