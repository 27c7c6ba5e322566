//! The one thread pool.
//!
//! Jobs are pulled from an iterator, one at a time and in its order. So a job list never has to be
//! held in memory, and threads that read a file move through it together, front to back.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Error, ErrorKind, Result};

/// How many threads do a piece of work, and what stops it.
#[derive(Clone, Default)]
pub struct Workers {
    threads: usize,
    cancel: Option<Arc<AtomicBool>>,
    progress: Option<Arc<dyn Fn(usize, usize) + Send + Sync>>,
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Workers").field("threads", &self.threads).finish_non_exhaustive()
    }
}

impl Workers {
    /// One thread for each core, which nothing cancels.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of threads; 0 is one for each core.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Stops the work with [`ErrorKind::Cancelled`] soon after `flag` is set.
    #[must_use]
    pub fn cancel_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }

    /// Calls `report` with the tensors done and their number, in each pass that reads many of them.
    #[must_use]
    pub fn on_progress(mut self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }

    /// Fails if the work has been cancelled. A long job should ask now and then.
    #[doc(hidden)]
    pub fn check_cancelled(&self) -> Result<()> {
        match &self.cancel {
            Some(flag) if flag.load(Ordering::Relaxed) => {
                Err(Error::new(ErrorKind::Cancelled, "interrupted; nothing was changed"))
            }
            _ => Ok(()),
        }
    }

    /// Runs every job, and stops at a failure. Of several failures it returns the earliest job's,
    /// so that the error does not depend on timing.
    #[doc(hidden)]
    pub fn run<J>(
        &self,
        jobs: impl Iterator<Item = J> + Send,
        run: impl Fn(J) -> Result<()> + Sync,
    ) -> Result<()> {
        let most_jobs = jobs.size_hint().1.unwrap_or(usize::MAX);
        let queue = Mutex::new(Queue { jobs: jobs.enumerate(), failure: None });
        let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || lock().next();
        let work = || {
            while let Some((number, job)) = next() {
                if let Err(error) = self.check_cancelled().and_then(|()| run(job)) {
                    lock().fail(number, error);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..self.thread_count().min(most_jobs) {
                // If the system has no more threads to give, the others do the work.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        match lock().failure.take() {
            Some((_, error)) => Err(error),
            None => Ok(()),
        }
    }

    /// Like [`run`](Self::run), and gives the results in the order of `items`.
    #[doc(hidden)]
    pub fn map<T: Sync, U: Send>(
        &self,
        items: &[T],
        map: impl Fn(&T) -> Result<U> + Sync,
    ) -> Result<Vec<U>> {
        let mut results: Vec<Option<U>> = items.iter().map(|_| None).collect();
        let done = AtomicUsize::new(0);
        self.run(items.iter().zip(&mut results), |(item, result)| {
            *result = Some(map(item)?);
            if let Some(report) = &self.progress {
                report(done.fetch_add(1, Ordering::Relaxed) + 1, items.len());
            }
            Ok(())
        })?;
        Ok(results.into_iter().flatten().collect())
    }

    /// How many threads that is on this machine.
    pub fn thread_count(&self) -> usize {
        match self.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            chosen => chosen,
        }
    }
}

struct Queue<I> {
    jobs: I,
    /// With the number of its job.
    failure: Option<(usize, Error)>,
}

impl<I: Iterator> Queue<I> {
    fn next(&mut self) -> Option<I::Item> {
        if self.failure.is_some() {
            return None;
        }
        self.jobs.next()
    }

    fn fail(&mut self, number: usize, error: Error) {
        if self.failure.as_ref().is_none_or(|(earliest, _)| number < *earliest) {
            self.failure = Some((number, error));
        }
    }
}
