use std::sync::Arc;

use tensorferry_quant::Imatrix;
use tensorferry_quant::store::{Limits, MemorySource, Result, Tensor, TensorMap};

fn dat(entries: &[(&str, u32, &[f32])]) -> Vec<u8> {
    let mut bytes = (entries.len() as u32).to_le_bytes().to_vec();
    for (name, calls, values) in entries {
        bytes.extend((name.len() as u32).to_le_bytes());
        bytes.extend(name.bytes());
        bytes.extend(calls.to_le_bytes());
        bytes.extend((values.len() as u32).to_le_bytes());
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
    bytes
}

fn read_dat(bytes: &[u8]) -> Result<Imatrix> {
    Imatrix::from_dat(Arc::new(MemorySource::new("m.dat", bytes.to_vec())), &Limits::default())
}

fn read_store(tensors: &[(&str, &[f32])]) -> Result<Imatrix> {
    let mut store = TensorMap::new();
    for (name, values) in tensors {
        store.insert(*name, Tensor::from_vec(values.to_vec(), &[values.len()])?)?;
    }
    store.metadata_mut().insert("imatrix.chunk_count", 7u32);
    Imatrix::from_store(&store, &Limits::default())
}

#[test]
fn sums_become_means_for_each_expert() {
    let sums = [2.0, 4.0, 0.0, 0.0, 8.0, 12.0];
    let matrix = read_store(&[("w.in_sum2", &sums), ("w.counts", &[2.0, 0.0, 4.0])]).unwrap();
    assert_eq!(**matrix.get("w").unwrap(), [1.0, 2.0, 1.0, 1.0, 2.0, 3.0]);
    assert_eq!((matrix.chunks(), matrix.dataset()), (7, None));
}

#[test]
fn the_older_form_may_lack_its_ending() {
    let mut bytes = dat(&[("a", 2, &[2.0, 6.0]), ("b", 0, &[5.0])]);
    let matrix = read_dat(&bytes).unwrap();
    assert_eq!(**matrix.get("a").unwrap(), [1.0, 3.0]);
    assert_eq!(**matrix.get("b").unwrap(), [5.0]);
    assert_eq!((matrix.chunks(), matrix.dataset()), (0, None));

    bytes.extend(b"\x09\0\0\0\x04\0\0\0wiki");
    let matrix = read_dat(&bytes).unwrap();
    assert_eq!((matrix.chunks(), matrix.dataset()), (9, Some("wiki")));
}

#[test]
fn a_damaged_matrix_is_refused() {
    let whole = dat(&[("a", 2, &[2.0, 6.0]), ("b", 1, &[5.0])]);
    for len in 0..whole.len() {
        assert!(read_dat(&whole[..len]).is_err(), "{len}");
    }
    for (result, words) in [
        (read_dat(b"The quick brown fox"), "not an importance matrix"),
        (read_dat(&dat(&[("a", 1, &[f32::NAN])])), "NaN"),
        (read_dat(&dat(&[("a", 1, &[-1.0])])), "-1"),
        (read_dat(&dat(&[("a", 1, &[1.0]), ("a", 1, &[1.0])])), "twice"),
        (read_store(&[("token_embd.weight", &[1.0])]), "not an importance matrix"),
        (read_store(&[("w.in_sum2", &[1.0])]), "no counts"),
        (read_store(&[("w.in_sum2", &[1.0; 3]), ("w.counts", &[1.0; 2])]), "3 sums for 2"),
        (read_store(&[("w.in_sum2", &[1.0]), ("w.counts", &[])]), "1 sums for 0"),
    ] {
        let error = result.unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
}
