//! Sound files.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tensorferry_torch::store::{FileSource, LocalFolder, MemorySource, NoticeKind, Source, shards};
use tensorferry_torch::{ReadOptions, Result, TensorStore};

use crate::{FIXTURES, expected, fixture, listing, positions, read, read_with};

/// Like a file on a server: no handle, no slice, and each read counts.
struct Remote(MemorySource, AtomicUsize);

impl Source for Remote {
    fn name(&self) -> &str {
        "remote"
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.read_at(offset, buffer)
    }
}

fn remote(name: &str) -> Arc<Remote> {
    Arc::new(Remote(MemorySource::new(name, fixture(name)), 0.into()))
}

#[test]
fn every_fixture_has_what_torch_says() -> Result<()> {
    for (name, tensors) in FIXTURES {
        let source: Arc<dyn Source> = remote(name);
        assert!(tensorferry_torch::sniff(&source)?, "{name}");
        for checkpoint in
            [read(&fixture(name))?, tensorferry_torch::read(source, &ReadOptions::default())?]
        {
            assert_eq!(listing(&checkpoint)?, expected(tensors), "{name}");
            checkpoint.checksums.iter().try_for_each(|checksum| checksum.verify())?;
        }
    }
    Ok(())
}

#[test]
fn opening_a_remote_file_takes_no_read_for_each_tensor() -> Result<()> {
    for (name, most) in [("dtypes.pt", 10), ("module-legacy.pt", 10)] {
        let source = remote(name);
        tensorferry_torch::read(source.clone(), &ReadOptions::default())?;
        assert!(source.1.load(Ordering::Relaxed) <= most, "{name}: {:?}", source.1);
    }
    Ok(())
}

/// A remote file that fails any read outside the plan, once it has one, and never confirms.
struct Planned(MemorySource, Mutex<Vec<Range<u64>>>);

impl Source for Planned {
    fn name(&self) -> &str {
        "planned"
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (plan, end) = (self.1.lock().unwrap(), offset + buffer.len() as u64);
        assert!(plan.is_empty() || plan.iter().any(|it| it.start <= offset && end <= it.end));
        self.0.read_at(offset, buffer)
    }

    fn plan_reads(&self, ranges: &[Range<u64>]) {
        self.1.lock().unwrap().extend_from_slice(ranges);
    }

    fn confirm(&self) -> Result<()> {
        Err(tensorferry_torch::Error::malformed("the hash differs"))
    }
}

#[test]
fn a_remote_file_hears_of_every_read_and_has_the_last_word() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["views.pt", "views-legacy.pt", "views-deflated.pt"] {
        let source = Arc::new(Planned(MemorySource::new(name, fixture(name)), Mutex::default()));
        let checkpoint = tensorferry_torch::read(source.clone(), &ReadOptions::default())?;
        let error = tensorferry_torch::save(&checkpoint, folder.path().join(name)).unwrap_err();
        assert_eq!(error.message(), "the hash differs");
        assert!(!source.1.lock().unwrap().is_empty(), "{name}");
    }
    Ok(())
}

#[test]
fn the_values_beside_the_tensors_are_read_on_request() -> Result<()> {
    let checkpoint = tensorferry_torch::read(remote("training.pt"), &ReadOptions::default())?;
    let values = checkpoint.values.to_json(&Default::default())?;
    assert_eq!(
        values.to_string(),
        r#"{"ema":{"shadow":{}},"meter":{},"epoch":3,"model":{},"state_dict":{}}"#
    );
    Ok(())
}

#[test]
fn a_module_keeps_its_ties_and_reports_its_other_tensors() -> Result<()> {
    for (name, variant, omitted) in [
        ("module.pt", "zip", "cache, plain"),
        ("module-legacy.pt", "non-zip", "cache, plain"),
        ("script.pt", "TorchScript", "plain"),
    ] {
        let module = read(&fixture(name))?;
        assert_eq!((&*module.variant, &module.root, module.notices.len()), (variant, &None, 1));
        assert!(module.notices[0].message.ends_with(&format!("omits: {omitted}")));
        assert_eq!(
            module.tensor("head.weight")?.identity(),
            module.tensor("model.0.weight")?.identity()
        );
    }
    Ok(())
}

#[test]
fn a_training_checkpoint_offers_other_roots() -> Result<()> {
    let ema = read_with(&fixture("training.pt"), &ReadOptions::default().with_root("ema.shadow"))?;
    assert_eq!(listing(&ema)?, expected("linear"));
    let unusual: Vec<_> =
        ema.callables.iter().filter(|it| !it.ordinary).map(|it| &it.name).collect();
    assert_eq!(unusual, ["__main__.Meter"]);
    Ok(())
}

#[test]
fn an_odd_tensor_is_read_or_unreadable_or_reported() -> Result<()> {
    let odd = read(&fixture("odd.pt"))?;
    for name in ["subclass", "pair.0"] {
        assert_eq!(odd.tensor(name)?.to_vec::<f32>()?, [1.0; 4]);
    }
    for (name, tensor, reason) in [
        ("coo", "f32 [2, 2]", "sparse"),
        ("csr", "f16 [2, 2]", "sparse"),
        ("meta", "f32 [2, 2]", "meta device"),
        ("quantised", "i8 [2, 2]", "quantised"),
        ("nested", "f32 []", "nested"),
        ("lazy", "u8 []", "lazy module"),
        ("bits", "u8 [2, 2]", "torch.bits8"),
    ] {
        assert_eq!(format!("{:?}", odd.tensor(name)?), format!("Tensor({tensor})"));
        assert!(odd.tensor(name)?.to_bytes().unwrap_err().message().contains(reason));
    }
    assert_eq!(odd.notices[0].kind, NoticeKind::Warning);
    assert!(odd.notices[0].message.contains("meter.total"));

    let error = tensorferry_torch::layout(&read(&fixture("packed.pt"))?).unwrap_err();
    assert_eq!(error.tensor(), Some("0._packed_params._packed_params"));
    Ok(())
}

#[test]
fn a_comment_and_zero_checksums_are_tolerated() -> Result<()> {
    let mut bytes = fixture("views.pt");
    positions(&bytes, b"PK\x01\x02").into_iter().for_each(|entry| bytes[entry + 16..][..4].fill(0));
    bytes.truncate(bytes.len() - 2);
    bytes.extend(1100u16.to_le_bytes());
    bytes.resize(bytes.len() + 1100, b' ');
    let checkpoint = read(&bytes)?;
    assert_eq!((listing(&checkpoint)?, checkpoint.checksums.len()), (expected("views"), 0));
    Ok(())
}

#[test]
fn other_archives_are_named() {
    let tar =
        |member: &[u8]| [member, &vec![0; 257 - member.len()], b"ustar\0", &[0; 249]].concat();
    let mut folder = fixture("views.pt");
    positions(&folder, b"data.pkl").into_iter().for_each(|at| folder[at] = b'D');
    for (bytes, words) in [
        (fixture("arrays.npz"), "numpy .npz"),
        (folder, "other files (views/Data.pkl"),
        (tar(b"sys_info"), "torch 0.1"),
        (tar(b"model/"), "a tar archive"),
        (b"\x50\x4b\x03\x04\0\0\0\0{}".to_vec(), "not a torch checkpoint"),
    ] {
        let error = read(&bytes).unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}

#[test]
fn shards_are_read_through_their_index() -> Result<()> {
    let (folder, parts) =
        (tempfile::tempdir()?, shards::split(&read(&fixture("dtypes.pt"))?, 200)?);
    let files = ["a.bin", "b.bin"];
    assert_eq!(parts.len(), files.len());
    for (file, part) in files.iter().zip(&parts) {
        tensorferry_torch::save(part, folder.path().join(file))?;
    }
    let index = folder.path().join("index.json");
    shards::index_layout(files.into_iter().zip(&parts))?.save(&index)?;
    let (index, folder) = (FileSource::open(index)?, LocalFolder::new(folder.path()));
    assert_eq!(
        listing(&tensorferry_torch::read_sharded(&index, &folder, &ReadOptions::default())?)?,
        expected("dtypes")
    );
    Ok(())
}
