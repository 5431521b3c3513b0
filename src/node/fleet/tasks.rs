//! Tasks that follow a list of jobs.

use std::hash::Hash;

use foldhash::HashMap;
use tokio_util::task::AbortOnDropHandle;

/// One task for each job. They end with this.
pub(super) struct Tasks<Job>(HashMap<Job, AbortOnDropHandle<()>>);

impl<Job: Clone + Eq + Hash> Tasks<Job> {
    pub(super) fn new() -> Self {
        Self(HashMap::default())
    }

    /// Starts `work` for each of `jobs` that is new, and ends the tasks of all other jobs.
    pub(super) fn follow<Work>(
        &mut self,
        jobs: impl Iterator<Item = Job>,
        work: impl Fn(Job) -> Work,
    ) where
        Work: Future<Output = ()> + Send + 'static,
    {
        let mut wanted = HashMap::default();
        for job in jobs {
            let start = || AbortOnDropHandle::new(tokio::spawn(work(job.clone())));
            let task = self.0.remove(&job).unwrap_or_else(start);
            wanted.insert(job, task);
        }
        self.0 = wanted;
    }
}
