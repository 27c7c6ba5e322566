use std::fs;
use std::path::{Path, PathBuf};

use tensorferry_gguf::store::{ErrorKind, Folder, Limit, Limits, LocalFolder, shards};
use tensorferry_gguf::{ReadOptions, TensorMap, TensorStore, layout_split, open, read_in};

use crate::{contents, encode, model, read};

/// Two tensors go to a part.
fn save_set(model: &TensorMap, folder: &Path, name: &str) -> Vec<PathBuf> {
    let parts = layout_split(model, 64).unwrap();
    let paths: Vec<_> =
        (0..parts.len()).map(|i| folder.join(shards::part_name(name, i, parts.len()))).collect();
    parts.into_iter().zip(&paths).for_each(|(part, path)| assert_eq!(part.save(path).unwrap(), []));
    paths
}

#[test]
fn the_first_part_stands_for_the_set() {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), model(5));
    model.metadata_mut().insert("general.alignment", 128u32);
    let file = open(&save_set(&model, folder.path(), "m.gguf")[0]).unwrap();
    assert_eq!((&*file.variant, &*file.notices), ("version 3, 3 parts", &[][..]));
    assert_eq!((contents(&file), file.metadata()), (contents(&model), model.metadata()));
}

#[test]
fn a_set_in_a_sub_folder_shares_one_limit() {
    let top = tempfile::tempdir().unwrap();
    fs::create_dir(top.path().join("q4")).unwrap();
    save_set(&model(5), top.path(), "q4/m.gguf");
    let (folder, name) = (LocalFolder::new(top.path()), "q4/m-00001-of-00003.gguf");
    let read = |most| {
        let options =
            ReadOptions::default().with_limits(Limits::default().with(Limit::Tensors, most));
        read_in(folder.open(name).unwrap().unwrap(), &folder, name, &options)
    };
    assert_eq!(read(5).unwrap().names().count(), 5);
    assert_eq!(read(4).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn one_part_is_a_plain_file() {
    let [only] = &layout_split(&model(2), 64).unwrap()[..] else { panic!("it was split") };
    assert_eq!(only.to_bytes().unwrap(), encode(&model(2)));
}

#[test]
fn no_part_is_taken_for_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let paths = save_set(&model(5), folder.path(), "m.gguf");
    let fails = |path: &Path, expected: &str| {
        let error = open(path).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    };
    assert!(read(&fs::read(&paths[0]).unwrap()).unwrap_err().message().contains("only part 1"));
    fails(&paths[1], "open the first part, `m-00001-of-00003.gguf`");

    let renamed = folder.path().join("renamed.gguf");
    fs::copy(&paths[0], &renamed).unwrap();
    fails(&renamed, "found by name");

    fs::copy(&save_set(&model(6), folder.path(), "other.gguf")[2], &paths[2]).unwrap();
    fails(&paths[0], "it is part 3 of 3 of a set of 6 tensors, where part 3 of 3 of a set of 5");
    fs::copy(&paths[1], &paths[2]).unwrap();
    fails(&paths[0], "it is part 2 of 3");
    fs::remove_file(&paths[2]).unwrap();
    fails(&paths[0], "`m-00003-of-00003.gguf` is missing");
}

#[test]
fn a_tensor_in_two_parts_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let paths = save_set(&model(3), folder.path(), "m.gguf");
    let mut bytes = fs::read(&paths[1]).unwrap();
    let at = bytes.windows(2).position(|window| window == b"t2").unwrap();
    bytes[at + 1] = b'0';
    fs::write(&paths[1], bytes).unwrap();
    assert!(open(&paths[0]).unwrap_err().message().contains("duplicate"));
}

#[test]
fn a_merged_file_with_leftover_keys_is_whole() {
    let mut bytes = layout_split(&model(3), 64).unwrap()[0].to_bytes().unwrap();
    let at = bytes.windows(11).position(|window| window == b"split.count").unwrap();
    bytes[at + 11 + 4] = 0;
    let file = read(&bytes).unwrap();
    assert_eq!(file.metadata(), model(0).metadata());
    assert!(file.notices[0].message.contains("not split"));
}
