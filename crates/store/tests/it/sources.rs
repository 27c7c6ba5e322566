//! Files, streams and folders.

use std::io::Read;
use std::sync::Arc;

use tensorferry_store::{ErrorKind, Folder, LocalFolder, Source, StreamSource, Tensor};

use crate::counting_in_file;

#[test]
fn a_file_that_shrinks_is_an_error() {
    let (file, tensor) = counting_in_file(&[100]);
    file.as_file().set_len(50).unwrap();
    let error = tensor.to_bytes().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Truncated);
    assert!(error.message().contains("shrank"));
}

#[test]
fn a_stream_is_read_at_any_offset_and_must_have_its_stated_size() {
    let stream = |stated: u64| {
        StreamSource::new("entry", stated, || {
            Ok(Box::new((&[1u8][..]).chain(std::io::repeat(9).take(99_999))))
        })
    };
    let (source, mut two) = (stream(100_000), [0; 2]);
    source.read_at(99_998, &mut two).unwrap();
    assert_eq!(two, [9, 9]);
    source.read_at(0, &mut two).unwrap();
    assert_eq!(two, [1, 9]);
    for stated in [10, 100_001] {
        assert_eq!(stream(stated).read_at(0, &mut two).unwrap_err().kind(), ErrorKind::Malformed);
    }
}

#[test]
fn a_path_cannot_leave_its_folder() {
    let top = tempfile::tempdir().unwrap();
    std::fs::create_dir(top.path().join("model")).unwrap();
    std::fs::write(top.path().join("secret"), "x").unwrap();
    let folder: Arc<dyn Folder> = Arc::new(LocalFolder::new(top.path().join("model")));
    for path in [
        "../secret",
        top.path().join("secret").to_str().unwrap(),
        r"..\secret",
        "C:secret",
        "a/../../secret",
    ] {
        assert!(folder.open(path).unwrap_err().message().contains("outside"), "{path}");
    }
    assert!(folder.open("secret").unwrap().is_none());
}

#[test]
fn bytes_in_memory_are_borrowed_where_they_lie_as_they_are() {
    let tensor = Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    assert_eq!(tensor.slice(0, 1..2).unwrap().as_slice::<f32>(), Some(&[3.0, 4.0][..]));
    assert_eq!(tensor.permute(&[1, 0]).unwrap().as_slice::<f32>(), None);
    assert_eq!(tensor.as_slice::<u32>(), None);
}

#[cfg(feature = "mmap")]
#[test]
#[allow(unsafe_code, reason = "mapping a file is unsafe")]
fn a_mapped_file_lends_its_bytes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [1u16, 2, 3].map(u16::to_le_bytes).concat()).unwrap();
    // SAFETY: the file is this test's own, and does not change.
    let mapped = Arc::new(unsafe { tensorferry_store::MappedSource::open(&file) }.unwrap());
    let tensor = Tensor::from_source(mapped, 2, tensorferry_store::DType::U16, &[2]).unwrap();
    assert_eq!(tensor.as_slice::<u16>(), Some(&[2, 3][..]));
}
