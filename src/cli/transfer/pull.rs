//! `outernet pull`.

use std::{ffi::OsString, os::unix::ffi::OsStrExt, path::PathBuf, sync::Arc};

use super::{
    Flags, Job, bad_input,
    report::{Far, Outcome},
};
use crate::{cli::Failure, folder::Wire};

#[derive(clap::Args)]
pub(in crate::cli) struct Pull {
    #[command(flatten)]
    flags: Flags,
    /// A `folder` application and perhaps a path in it, such as edge-01/logs/today.log or @GROUP/logs
    #[arg(value_name = "SOURCE")]
    remote: OsString,
    /// Where that goes. Each member of a group gets a folder of its name there
    #[arg(value_name = "PATH")]
    path: PathBuf,
}

impl Pull {
    pub(in crate::cli) async fn run(self) -> Result<(), Failure> {
        let (job, path) = (Arc::new(Job::new(self.flags, &self.remote).await?), self.path);
        job.local(&path).check_patterns().map_err(bad_input)?;
        job.for_each(async move |job: &Arc<Job>, far: &Far| {
            let is_folder = far.member.is_some() || path.as_os_str().as_bytes().ends_with(b"/");
            let path = far.member.iter().fold(path.clone(), |path, name| path.join(name.as_str()));
            let own = far.clone();
            let pull = move |job: &Job, wire: &mut Wire<'_>| {
                job.local(&path).pull(is_folder, wire, &mut |change| job.show_change(&own, change))
            };
            let pulled = job.live(&far.destination, far.member.is_none(), pull).await;
            pulled.map_or_else(|trouble| Outcome::Failed(trouble.why), Outcome::Done)
        })
        .await
    }
}
