//! How `diff`, `infer` and `inspect` read a source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tensorferry::{
    DType, DiffOptions, Error, ErrorKind, InferOptions, InspectOptions, Model, Result, Source,
    Tensor, Workers,
};

use super::{in_memory, store};

/// Zeros, which count their reads, ask for the work to stop, and do not stand by their bytes.
#[derive(Default)]
struct Watched {
    planned: AtomicBool,
    reads: AtomicUsize,
    cancel: Arc<AtomicBool>,
}

impl Source for Watched {
    fn name(&self) -> &str {
        "watched"
    }

    fn size(&self) -> u64 {
        1 << 21
    }

    fn plan_reads(&self, _: &[std::ops::Range<u64>]) {
        self.planned.store(true, Ordering::Relaxed);
    }

    fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
        assert!(self.planned.load(Ordering::Relaxed));
        self.reads.fetch_add(1, Ordering::Relaxed);
        self.cancel.store(true, Ordering::Relaxed);
        buffer.fill(0);
        Ok(())
    }

    fn confirm(&self) -> Result<()> {
        Err(Error::invalid("it changed"))
    }
}

#[test]
fn reads_are_announced_and_confirmed_and_stop_within_a_tensor() {
    let jobs: [fn(&Model, Workers) -> Option<Error>; 3] = [
        |model, workers| {
            let mut options = DiffOptions::default();
            options.workers = workers;
            tensorferry::diff(model, model, &options).err()
        },
        |model, workers| {
            let mut options = InferOptions::default();
            options.workers = workers;
            tensorferry::infer(model, model, &options).err()
        },
        |model, workers| {
            let mut options = InspectOptions::default();
            (options.workers, options.stats) = (workers, true);
            tensorferry::inspect(model, &options).err()
        },
    ];
    for job in jobs {
        let source = Arc::new(Watched::default());
        let tensor = Tensor::from_source(source.clone(), 0, DType::F32, &[1 << 19]).unwrap();
        let model = in_memory(&store([("w", tensor)]));
        let error = job(&model, Workers::new().threads(1).cancel_on(source.cancel.clone()));
        assert_eq!(error.unwrap().kind(), ErrorKind::Cancelled);
        assert!(source.reads.load(Ordering::Relaxed) <= 2);
        assert_eq!(job(&model, Workers::new()).unwrap().message(), "it changed");
    }
}
