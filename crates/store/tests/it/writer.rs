//! Output is right on any number of threads, and appears whole or not at all.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tensorferry_store::{DType, ErrorKind, FileSet, Layout, Tensor, Writer};

use crate::counting_in_file;

fn set(files: impl IntoIterator<Item = (std::path::PathBuf, Layout)>) -> FileSet {
    let mut set = FileSet::new();
    files.into_iter().for_each(|(path, layout)| set.push(path, layout));
    set
}

fn contents(folder: &Path) -> Vec<(String, String)> {
    let entries = folder.read_dir().unwrap().map(Result::unwrap);
    let mut files: Vec<_> = entries
        .map(|entry| {
            (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap())
        })
        .collect();
    files.sort();
    files
}

fn failing() -> Layout {
    let mut layout = Layout::new();
    layout
        .push_tensor("huge", Tensor::full(1e9f32, &[4]).unwrap().cast(DType::F16).unwrap())
        .unwrap();
    layout
}

#[test]
fn copies_tiles_padding_and_checksums_do_not_depend_on_the_threads() {
    let (_file, tensor) = counting_in_file(&[8300, 530]);
    let mut layout = Layout::from_bytes(*b"crc:....crc:....");
    layout.push_tensor("passed through", tensor.slice(0, 7..999).unwrap()).unwrap();
    // The source's data starts one byte into a page, and the kernel copies what lies alike in the output.
    layout.pad_to(4096);
    layout.push_bytes(b"-");
    layout.push_tensor("copied by the kernel", tensor.slice(0, 0..99).unwrap()).unwrap();
    let rows = layout.push_tensor("rows", tensor.slice(0, 0..600).unwrap()).unwrap();
    let transposed = layout.push_tensor("transposed", tensor.permute(&[1, 0]).unwrap()).unwrap();
    layout.push_bytes(b"end");
    layout.patch_crc32(rows, 4);
    layout.patch_crc32(transposed, 12);
    layout.start_crc32_with(transposed, b"a header");
    let (expected, folder) = (layout.to_bytes().unwrap(), tempfile::tempdir().unwrap());
    for threads in [1, 5] {
        let (path, done) =
            (folder.path().join(format!("new/{threads}")), Arc::new(AtomicU64::new(0)));
        let seen = done.clone();
        let writer = Writer::new()
            .threads(threads)
            .on_progress(move |done, _| _ = seen.fetch_max(done, Ordering::Relaxed));
        writer.write(&set([(path.clone(), layout.clone())])).unwrap();
        assert!(fs::read(path).unwrap() == expected);
        assert_eq!(done.load(Ordering::Relaxed), layout.size());
    }
}

#[test]
fn a_failure_in_any_file_leaves_every_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second, stale] = ["first", "second", "stale"].map(|name| folder.path().join(name));
    fs::write(&first, "old").unwrap();
    fs::write(&stale, "old").unwrap();
    let mut files =
        set([(first, Layout::from_bytes("new")), (second.join("in/folders"), failing())]);
    files.supersede_versions_of(stale);
    let error = Writer::new().overwrite(true).write(&files).unwrap_err();
    assert_eq!(error.tensor(), Some("huge"));
    assert_eq!(
        contents(folder.path()),
        [("first".into(), "old".into()), ("stale".into(), "old".into())]
    );
}

#[test]
fn an_obstacle_that_appears_while_writing_leaves_the_old_files() {
    let folder = tempfile::tempdir().unwrap();
    let [whole, shard] = ["whole", "shard"].map(|name| folder.path().join(name));
    fs::write(&shard, "old").unwrap();
    let mut layout = Layout::new();
    layout.push_tensor("new", Tensor::from_vec(b"new".to_vec(), &[3]).unwrap()).unwrap();
    let mut files = set([(whole.clone(), layout)]);
    files.supersede_versions_of(shard);
    let obstacle = whole.join("in the way");
    let writer = Writer::new().overwrite(true).on_progress(move |done, _| {
        if done > 0 {
            fs::create_dir_all(&obstacle).unwrap();
        }
    });
    let error = writer.write(&files).unwrap_err();

    fs::remove_dir_all(whole).unwrap();
    assert_eq!(contents(folder.path()), [("shard".into(), "old".into())], "{error}");
}

#[test]
fn a_file_that_is_open_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, "old").unwrap();
    let reader = fs::File::open(&path).unwrap();
    Layout::from_bytes("new").save(path).unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "old");
    assert_eq!(contents(folder.path()), [("file".into(), "new".into())]);
}

#[test]
fn nothing_is_replaced_or_removed_without_permission() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
    fs::write(&old, "old").unwrap();
    let mut superseding = set([(new, Layout::from_bytes("new"))]);
    superseding.supersede_versions_of(&old);
    for files in [&set([(old, Layout::from_bytes("new"))]), &superseding] {
        assert_eq!(Writer::new().write(files).unwrap_err().kind(), ErrorKind::Exists);
    }
    Writer::new().overwrite(true).write(&superseding).unwrap();
    assert_eq!(contents(folder.path()), [("new".into(), "new".into())]);
}

#[test]
fn cancelling_midway_leaves_nothing() {
    let (folder, flag) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let mut layout = Layout::new();
    layout.push_tensor("zeros", Tensor::zeros(DType::U8, &[1 << 20]).unwrap()).unwrap();
    let writer = Writer::new()
        .cancel_on(flag.clone())
        .on_progress(move |done, _| flag.store(done > 0, Ordering::Relaxed));
    assert_eq!(
        writer.write(&set([(folder.path().join("file"), layout)])).unwrap_err().kind(),
        ErrorKind::Cancelled
    );
    assert_eq!(contents(folder.path()), []);
}

#[cfg(unix)]
#[test]
fn too_little_space_is_reported_before_writing() {
    let (folder, mut layout) = (tempfile::tempdir().unwrap(), Layout::new());
    layout.push_tensor("zeros", Tensor::zeros(DType::U8, &[1 << 60]).unwrap()).unwrap();
    assert!(
        layout.save(folder.path().join("file")).unwrap_err().message().contains("not enough space")
    );
    assert_eq!(contents(folder.path()), []);
}

#[cfg(unix)]
#[test]
fn a_new_file_has_ordinary_permissions_and_a_replaced_one_keeps_its_own() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let [ours, plain] = ["ours", "plain"].map(|name| folder.path().join(name));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    fs::write(&plain, "").unwrap();
    Layout::from_bytes("new").save(&ours).unwrap();
    assert_eq!(mode(&ours), mode(&plain));
    fs::set_permissions(&ours, fs::Permissions::from_mode(0o640)).unwrap();
    Layout::from_bytes("newer").save(&ours).unwrap();
    assert_eq!(mode(&ours), 0o640);
}

#[test]
fn what_a_killed_run_had_set_aside_goes_once_it_is_superseded() {
    let folder = tempfile::tempdir().unwrap();
    for (aside, name) in [(".tensorferry-1.old", "a"), (".tensorferry-2.old", "another")] {
        fs::create_dir(folder.path().join(aside)).unwrap();
        fs::write(folder.path().join(aside).join(name), "old").unwrap();
    }
    let files = set([(folder.path().join("a"), Layout::from_bytes("new"))]);
    let is_left = |aside: &str| folder.path().join(aside).exists();
    Writer::new().write(&files).unwrap();
    assert!(is_left(".tensorferry-1.old"));
    Writer::new().overwrite(true).write(&files).unwrap();
    assert!(!is_left(".tensorferry-1.old") && is_left(".tensorferry-2.old"));
}
