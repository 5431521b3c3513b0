//! `outernet push`: live for a node that is up, and with `--queue` as one message for the others.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufWriter},
    path::PathBuf,
    rc::Rc,
    sync::Arc,
};

use tokio::{sync::OnceCell, task::spawn_blocking};

use super::{
    Flags, Job, bad_input,
    report::{Far, Outcome},
};
use crate::{
    Code, Message, SendOptions,
    cli::{Failure, output},
    client::FileSource,
    folder::{BUFFER, Report, Stamp, Wire},
    text::describe,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Push {
    #[command(flatten)]
    flags: Flags,
    /// Queue the whole folder for each node that cannot be reached now
    #[arg(long, conflicts_with = "dry_run")]
    queue: bool,
    /// A folder, whose contents go, or one file
    #[arg(value_name = "PATH")]
    path: PathBuf,
    /// A `folder` application and perhaps a path in it, such as edge-01/conf or @GROUP/conf/site
    #[arg(value_name = "DEST")]
    remote: OsString,
}

/// The push as one message, which is made when the first node needs it.
struct Package {
    id: String,
    packed: OnceCell<Result<(File, Report), String>>,
}

impl Push {
    pub(in crate::cli) async fn run(self) -> Result<(), Failure> {
        let (mut job, path) = (Job::new(self.flags, &self.remote).await?, self.path);
        job.local(&path).check_source().map_err(bad_input)?;
        let node = job.flags.node.clone();
        let number = node
            .client()
            .next_push()
            .await
            .map_err(|error| Failure::Negative(node.explain(&error)))?;
        if self.queue && number == 0 {
            return Err(Failure::Negative(
                "--queue needs a `store` at the node that this talks to".into(),
            ));
        }
        let stamp = Stamp { number, series: job.local(&path).series().map_err(bad_input)? };
        job.request.stamp = stamp;
        let series = format!("push-{:016x}-", stamp.series);
        let id = format!("{series}{number:020}");
        let package = Rc::new(Package { id, packed: OnceCell::new() });
        let (shared, queues) = (package.clone(), self.queue);
        let push = async move |job: &Arc<Job>, far: &Far| {
            let (own, source) = (far.clone(), path.clone());
            let push = move |job: &Job, wire: &mut Wire<'_>| {
                job.local(&source).push(wire, &mut |change| job.show_change(&own, change))
            };
            match job.live(&far.destination, far.member.is_none(), push).await {
                Ok(report) => Outcome::Done(report),
                Err(trouble) if queues && trouble.is_on_the_way => {
                    shared.send(job, path.clone(), far).await.unwrap_or_else(Outcome::Failed)
                }
                Err(trouble) => Outcome::Failed(trouble.why),
            }
        };
        let pushed = Arc::new(job).for_each(push).await;
        if package.packed.initialized()
            && let Err(error) = node.client().drop_replaced_pushes(&series).await
        {
            output::note(format_args!(
                "earlier pushes stay in the queue: {}",
                node.explain(&error)
            ));
        }
        pushed
    }
}

impl Package {
    async fn send(&self, job: &Arc<Job>, path: PathBuf, far: &Far) -> Result<Outcome, String> {
        let cannot = |error: io::Error| format!("cannot pack it in $TMPDIR: {}", describe(&error));
        let packed = self.packed.get_or_init(async || {
            let job = job.clone();
            let packed = spawn_blocking(move || {
                let mut file = BufWriter::with_capacity(BUFFER, tempfile::tempfile()?);
                let report = job.local(&path).pack(&mut file)?;
                Ok((file.into_inner()?, report))
            });
            packed.await.unwrap_or_else(|panic| Err(panic.into())).map_err(cannot)
        });
        let (file, report) = packed.await.as_ref()?;
        let (size, file) =
            (file.metadata().map_err(cannot)?.len(), file.try_clone().map_err(cannot)?);
        let message =
            Message::of_file(FileSource::Spool(file), Some(size)).with_id(self.id.as_str());
        let options = SendOptions::default().queue();
        let receipts = job.flags.node.client().send_all(&far.destination, [message], options).await;
        let reply = receipts[0].outcome().map_err(|error| job.flags.node.explain(error))?;
        Ok(Outcome::Packed { is_queued: reply.code() == Code::Queued, report: report.clone() })
    }
}
