//! `outernet deploy`: a network file as a compose file, or as Kubernetes manifests.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use super::{Failure, load_and_warn, output};
use crate::{
    Network,
    lab::deploy::{Deployment, Output, Platform, deployment},
    text::describe,
};

#[derive(clap::Args)]
pub(super) struct Deploy {
    /// A network file
    file: PathBuf,
    /// What will run the containers
    #[arg(long, value_enum)]
    to: Platform,
    /// The folder for the files, which is made if need be
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// An image that was built from Outernet's Dockerfile, or from one on top of it
    #[arg(long, value_name = "NAME", default_value = "outernet", value_parser = image)]
    image: String,
    /// Replace files that are there
    #[arg(long)]
    force: bool,
}

fn image(name: &str) -> Result<String, &'static str> {
    let is_sound = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    is_sound.then(|| name.into()).ok_or("an image's name has only letters, digits and . _ - / : @")
}

impl Deploy {
    pub(super) fn run(self) -> Result<(), Failure> {
        let network = load_and_warn(&self.file)?;
        let Deployment { files, warnings, command } = deployment(&network, self.to, &self.image)?;
        // Nothing is written unless everything may be.
        files.iter().try_for_each(|file| self.check(file, &network))?;
        let failed = |path: &Path, error| {
            Failure::Negative(format!("cannot write {}: {}", path.display(), describe(&error)))
        };
        // A service's folder may have held another node's key, before the file changed.
        for folder in
            files.iter().filter_map(|file| self.key_folder(file)).filter(|folder| folder.exists())
        {
            remove_keys(&folder).map_err(|error| failed(&folder, error))?;
        }
        for file in &files {
            let path = self.out.join(&file.path);
            self.write(file, &path).map_err(|error| failed(&path, error))?;
            output::result(format!("made {}\n", path.display()))?;
        }
        let stale = self.stale_secrets(&files).map(|path| {
            format!(
                "{} is not part of this deployment, and may hold a key; remove it",
                path.display()
            )
        });
        warnings
            .into_iter()
            .chain(stale)
            .for_each(|warning| output::note(format_args!("warning: {warning}")));
        output::result(format!("Start it in {} with: {command}\n", self.out.display()))
    }

    /// What an earlier deployment has left of its keys. They might be somebody's only copy.
    fn stale_secrets(&self, files: &[Output]) -> impl Iterator<Item = PathBuf> {
        let key_folders = fs::read_dir(self.out.join("keys")).into_iter().flatten().flatten();
        let secrets = Some(self.out.join("secrets.yaml")).filter(|path| path.exists());
        let is_current =
            |path: &Path| files.iter().any(|file| self.out.join(&file.path).starts_with(path));
        key_folders.map(|entry| entry.path()).chain(secrets).filter(move |path| !is_current(path))
    }

    /// The folder that one container gets its key from.
    fn key_folder(&self, file: &Output) -> Option<PathBuf> {
        file.path
            .parent()
            .filter(|folder| file.is_secret && !folder.as_os_str().is_empty())
            .map(|folder| self.out.join(folder))
    }

    fn check(&self, file: &Output, network: &Network) -> Result<(), Failure> {
        let (path, folder) = (self.out.join(&file.path), self.key_folder(file));
        let is_same = |ours: Option<&PathBuf>, theirs: Option<&PathBuf>| {
            let [ours, theirs] = [ours, theirs].map(|path| path?.canonicalize().ok());
            ours.is_some() && ours == theirs
        };
        if is_same(Some(&path), Some(&self.file))
            || is_same(folder.as_ref(), network.certificates.as_ref())
        {
            return Err(Failure::BadInput(format!(
                "{} is what the deployment is made from; choose another --out",
                path.display()
            )));
        }
        match [Some(path), folder]
            .into_iter()
            .flatten()
            .find(|path| path.symlink_metadata().is_ok())
        {
            Some(path) if !self.force => Err(Failure::BadInput(format!(
                "{} is there already; add --force to replace it",
                path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// A container's user must be able to read its key, so there the folder above keeps others out.
    fn write(&self, file: &Output, path: &Path) -> io::Result<()> {
        let (folder, key_folder) = (path.parent().unwrap_or(&self.out), self.key_folder(file));
        fs::create_dir_all(folder)?;
        if let Some(all_keys) = key_folder.as_deref().and_then(Path::parent) {
            fs::set_permissions(all_keys, Permissions::from_mode(0o700))?;
        }
        if folder != self.out {
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        let mut new = NamedTempFile::new_in(folder)?;
        new.write_all(file.text.as_bytes())?;
        new.as_file().set_permissions(Permissions::from_mode(
            if file.is_secret && key_folder.is_none() { 0o600 } else { 0o644 },
        ))?;
        new.persist(path).map(drop).map_err(|failure| failure.error)
    }
}

fn remove_keys(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|kind| kind == "key" || kind == "crt") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
