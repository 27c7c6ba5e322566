//! What trainers leave behind: folders that DeepSpeed and torch wrote, and Meta's layout.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::ThreadId;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorferry::store::{Files, Folder, Limit, LocalFolder, Source};
use tensorferry::{ErrorKind, Limits, Model, Opener, Result, Tensor, TensorMap, TensorStore};
use tensorferry_steps::join;

use crate::{Scratch, has_code, model, positions, random, repository, says, values};

const FIXTURES: &str = "crates/tensorferry/tests/fixtures/training";
const KINDS: [&str; 5] = ["zero1", "zero2", "zero3", "dcp", "dtensor"];

/// Each tensor's dtype, shape and bytes.
fn content(store: &dyn TensorStore) -> Result<BTreeMap<String, (String, Vec<u8>)>> {
    let mut content = BTreeMap::new();
    for (name, tensor) in store.entries()? {
        content.insert(name.to_owned(), (format!("{tensor:?}"), tensor.to_bytes()?));
    }
    Ok(content)
}

/// Copies a fixture, and lists the files of its ranks.
fn copy(kind: &str) -> (Scratch, Vec<String>) {
    let (scratch, fixture) = (Scratch::new(), format!("{FIXTURES}/{kind}"));
    let mut ranks = kind.to_owned();
    if kind.starts_with("zero") {
        let latest = fs::read_to_string(repository(&fixture).join("latest")).unwrap();
        scratch.write(&format!("{kind}/latest"), &latest);
        ranks = format!("{kind}/{latest}");
    }
    scratch.copy(&format!("{FIXTURES}/{ranks}"), &ranks);
    let files = scratch.list(&ranks).iter().map(|name| format!("{ranks}/{name}")).collect();
    (scratch, files)
}

fn is_called_a_part(model: &Model) -> bool {
    model
        .checkpoint()
        .notices
        .iter()
        .any(|notice| notice.code() == "rank-alone" && notice.flaw().is_some())
}

#[test]
fn a_folder_opens_as_the_model_that_its_library_makes_of_it() -> Result<()> {
    for kind in KINDS {
        let folder = repository(FIXTURES).join(kind);
        let mut expected = content(&tensorferry::open(folder.with_extension("safetensors"))?)?;
        if kind == "zero1" {
            // In this stage DeepSpeed's script loses the frozen weight.
            let frozen = content(&tensorferry::open(folder.with_file_name("zero2.safetensors"))?)?;
            expected.insert("2.weight".into(), frozen["2.weight"].clone());
        }
        assert_eq!(content(&tensorferry::open(folder)?)?, expected, "{kind}");
    }
    Ok(())
}

#[test]
fn a_lost_rank_is_named() {
    for kind in KINDS {
        let (scratch, files) = copy(kind);
        for file in files.iter().filter(|file| file.contains("rank") || file.ends_with("distcp")) {
            fs::rename(scratch.path(file), scratch.path("aside")).unwrap();
            let error = tensorferry::open(scratch.path(kind)).expect_err(file).to_string();
            let name = Path::new(file).file_name().unwrap().to_str().unwrap();
            assert!(error.contains(name), "{file}: {error}");
            fs::rename(scratch.path("aside"), scratch.path(file)).unwrap();
        }
    }
}

#[test]
fn one_ranks_file_says_that_it_is_a_part() -> Result<()> {
    for file in ["dtensor/rank0.pt", "zero3/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"]
    {
        assert!(is_called_a_part(&tensorferry::open(repository(FIXTURES).join(file))?), "{file}");
    }
    Ok(())
}

#[test]
fn a_file_that_is_cut_short_is_named() {
    for kind in KINDS {
        let (scratch, files) = copy(kind);
        let intact = content(&scratch.open(kind)).unwrap();
        for file in files {
            let bytes = fs::read(scratch.path(&file)).unwrap();
            for len in [0, 1, 40, bytes.len() / 2, bytes.len() - 1] {
                scratch.write(&file, &bytes[..len]);
                match tensorferry::open(scratch.path(kind)).and_then(|model| content(&model)) {
                    // What was lost is not among the weights.
                    Ok(found) => assert_eq!(found, intact, "{file} cut at {len}"),
                    Err(error) => {
                        let name = file.rsplit('/').next().unwrap();
                        assert!(error.to_string().contains(name), "{file} cut at {len}: {error}");
                    }
                }
            }
            scratch.write(&file, bytes);
        }
    }
}

/// Overwrites the one `old` in a torch file, and turns its checksums off, as torch can.
fn patch(scratch: &Scratch, file: &str, old: &[u8], new: &[u8]) {
    scratch.edit(file, |bytes| {
        let at = positions(bytes, old)[0];
        bytes[at..][..new.len()].copy_from_slice(new);
        for entry in positions(bytes, b"PK\x01\x02") {
            bytes[entry + 16..entry + 20].fill(0);
        }
    });
}

#[test]
fn a_flipped_bit_in_any_ranks_weights_is_refused() -> Result<()> {
    for (kind, name) in KINDS.into_iter().zip(["0.weight", "0.weight", "0.weight", "rows", "rows"])
    {
        let (scratch, files) = copy(kind);
        let data = scratch.open(kind).tensor(name)?.to_bytes()?;
        // These two values lie side by side in one rank's file.
        let (file, at) = files
            .iter()
            .filter(|file| !file.contains("model_states"))
            .flat_map(|file| {
                let found = positions(&fs::read(scratch.path(file)).unwrap(), &data[16..24]);
                found.into_iter().map(move |at| (file, at))
            })
            .next()
            .unwrap();
        scratch.edit(file, |bytes| bytes[at] ^= 1);
        assert!(scratch.refusal(kind).contains("CRC"), "{kind}");
    }
    Ok(())
}

#[test]
fn a_rank_of_another_step_is_refused() {
    for kind in &KINDS[..3] {
        let (scratch, files) = copy(kind);
        let file = files.iter().find(|file| file.contains("rank_1_mp_rank_00_optim")).unwrap();
        // The record of a tensor with one value, and the descriptor that follows it.
        let step = |step: f32| [&b"Z"[..], &step.to_le_bytes(), b"PK"].concat();
        patch(&scratch, file, &step(1.0), &step(2.0));
        assert!(scratch.refusal(kind).contains("is of step 2"), "{kind}");
    }
}

#[test]
fn a_frozen_weight_that_was_never_saved_makes_the_model_incomplete() {
    let (scratch, files) = copy("zero3");
    patch(&scratch, &files[0], b"frozen_param_shapes", b"unused");
    assert!(scratch.refusal("zero3").contains("no file has: 2.weight"));
}

#[test]
fn shards_win_over_a_stub_or_a_stray_file_but_not_over_a_finished_model() -> Result<()> {
    for kind in KINDS {
        let (scratch, _) = copy(kind);
        let joined = scratch.open(kind);
        let expected = content(&joined)?;
        for (name, tensors) in [
            ("value_head.safetensors", "head 2 2"),
            ("model.safetensors", "head 1 2"),
            ("model.safetensors", "0.weight 0, table 100 100"),
            ("model.safetensors", "flattened 1000"),
            ("pytorch_model.bin", "0.weight 0"),
        ] {
            let path = format!("{kind}/{name}");
            scratch.save(&model(1, tensors), &path);
            let report = scratch.convert(kind, "out.safetensors", |_| ())?;
            assert!(says(&report, name), "{kind}: {tensors}");
            assert_eq!(content(&scratch.open("out.safetensors"))?, expected, "{kind}: {tensors}");
            scratch.write(&path, "");
            assert_eq!(content(&scratch.open(kind))?, expected, "{kind}: {name} is empty");
            fs::remove_file(scratch.path(&path))?;
        }
        let finished = model(1, "finished 9 9");
        scratch.save(&finished, &format!("{kind}/model.safetensors"));
        assert_eq!(content(&scratch.open(kind))?, content(&finished)?, "{kind}");
    }
    Ok(())
}

#[test]
fn an_empty_adapter_gives_way_to_the_adapter_in_the_shards() -> Result<()> {
    let scratch = Scratch::new();
    let wrapped = "q.base_layer.weight 4 4, q.base_layer.bias 4, q.lora_A.default.weight 2 4
        q.lora_B.default.weight 4 2, head.original_module.weight 2 4
        head.modules_to_save.default.weight 2 4";
    let wrapped = model(1, wrapped);
    scratch.save(&wrapped, "m/hf_model_0001_0.pt");
    scratch.save(&model(1, "q.lora_A.weight 0, q.base_layer.bias 4"), "m/adapter_model.bin");
    scratch.convert("m", "out/", |_| ())?;
    let adapter = scratch.open("out/adapter_model.safetensors");
    let names = ["q.base_layer.bias", "q.lora_A.weight", "q.lora_B.weight", "head.weight"];
    assert!(adapter.names().eq(names));
    assert_eq!(values(&adapter, names[3]), values(&wrapped, "head.modules_to_save.default.weight"));
    Ok(())
}

#[test]
fn the_limits_on_a_distributed_checkpoints_tables_grow_with_its_ranks() {
    let (scratch, _) = copy("dcp");
    let limits = Limits::default().with(Limit::PickleValues, 1000);
    let open = || Opener::new().with_limits(limits.clone()).open(scratch.path("dcp"));
    assert_eq!(open().unwrap_err().kind(), ErrorKind::Limit);
    (3..160).for_each(|rank| scratch.write(&format!("dcp/__{rank}_0.distcp"), ""));
    open().unwrap();
}

/// Like a file on a server. No read is answered before a second thread has asked too.
struct Remote(Arc<dyn Source>, Arc<(Mutex<HashSet<ThreadId>>, Condvar)>);

impl Source for Remote {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (threads, changed) = &*self.1;
        let mut threads = threads.lock().unwrap();
        threads.insert(std::thread::current().id());
        changed.notify_all();
        let waited =
            changed.wait_timeout_while(threads, Duration::from_secs(60), |it| it.len() < 2);
        assert!(!waited.unwrap().1.timed_out(), "one thread reads every chunk");
        self.0.read_at(offset, buffer)
    }
}

#[test]
fn the_chunks_of_a_remote_checkpoint_are_opened_side_by_side() -> Result<()> {
    let folder: Arc<dyn Folder> = Arc::new(LocalFolder::new(repository(FIXTURES).join("dcp")));
    let (mut files, threads) = (Files::new(folder.clone()), Arc::default());
    for name in folder.list("")?.iter().filter(|name| name.ends_with(".distcp")) {
        files.replace(name, Arc::new(Remote(folder.require(name)?, Arc::clone(&threads))));
    }
    let readers = join::Readers {
        plain: tensorferry_torch::read_plain,
        tables: tensorferry_torch::read_tables,
        checkpoint: tensorferry_torch::read,
    };
    let joined = join::open(&files, &Default::default(), readers)?.unwrap();
    assert_eq!(content(&joined)?, content(&tensorferry::open(folder.name())?)?);
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(14),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn changed_bytes_are_read_or_blamed_on_a_file(
        kind in prop::sample::select(&KINDS[..]),
        file: prop::sample::Index,
        // The pickles are at the start.
        changes in [(0..2000usize, any::<u8>()), (0..2000usize, any::<u8>())],
    ) {
        let (scratch, files) = copy(kind);
        let file = file.get(&files);
        let mut bytes = fs::read(scratch.path(file))?;
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        scratch.write(file, bytes);
        if let Err(error) = scratch.convert(kind, "out.safetensors", |_| ()) {
            prop_assert!(error.file().is_some_and(|file| file.contains(kind)), "{}", error);
        }
    }
}

const META: &str = "tok_embeddings.weight 12 8, layers.#.attention_norm.weight 8
    layers.#.attention.wq.weight 8 8, layers.#.attention.wk.weight 4 8
    layers.#.attention.wv.weight 4 8, layers.#.attention.wo.weight 8 8
    layers.#.ffn_norm.weight 8, layers.#.feed_forward.w1.weight 16 8
    layers.#.feed_forward.w2.weight 8 16, layers.#.feed_forward.w3.weight 16 8
    norm.weight 8, output.weight 12 8";

/// One of four ranks' share of a tensor. There are two key heads, so neighbours have the same.
fn share(name: &str, tensor: &Tensor, rank: usize, embedding_axis: usize) -> Result<Tensor> {
    let (axis, parts) = match name.rsplit('.').nth(1).unwrap() {
        "tok_embeddings" => (embedding_axis, 4),
        "wo" | "w2" => (1, 4),
        "wk" | "wv" => (0, 2),
        "wq" | "w1" | "w3" | "output" => (0, 4),
        _ => (0, 1),
    };
    let (len, part) = (tensor.shape()[axis] / parts, rank * parts / 4);
    tensor.slice(axis, part * len..(part + 1) * len)
}

#[test]
fn metas_files_are_joined_along_each_layers_own_axis() -> Result<()> {
    let whole = model(2, META);
    for embedding_axis in [0, 1] {
        let scratch = Scratch::new();
        scratch.write("m/params.json", r#"{"dim":8,"n_layers":2,"n_heads":4,"n_kv_heads":2}"#);
        for rank in 0..4 {
            let mut part = TensorMap::new();
            for (name, tensor) in &whole {
                part.insert(name, share(name, tensor, rank, embedding_axis)?)?;
            }
            scratch.save(&part, &format!("m/consolidated.0{rank}.pth"));
        }
        assert_eq!(content(&scratch.open("m"))?, content(&whole)?);
        assert!(is_called_a_part(&scratch.open("m/consolidated.00.pth")));

        fs::remove_file(scratch.path("m/consolidated.03.pth"))?;
        let error = tensorferry::open(scratch.path("m")).unwrap_err();
        assert!(error.message().contains("consolidated.03.pth"), "{error}");
    }
    Ok(())
}

#[test]
fn ranks_that_hold_other_values_under_one_name_are_refused_unless_they_have_only_drifted()
-> Result<()> {
    let ones = |shape: &[usize]| Tensor::full(1f32, shape);
    let ends_otherwise = Tensor::concat(&[ones(&[99, 8])?, random("end", &[1, 8])], 0)?;
    for (name, first, second, is_whole) in [
        ("experts.up", ones(&[2, 8])?, Tensor::full(1.001f32, &[2, 8])?, false),
        ("experts.up", ones(&[100, 8])?, ends_otherwise, false),
        ("experts.bias", ones(&[8])?, random("other", &[8]), false),
        ("norm.weight", ones(&[8])?, Tensor::full(1.001f32, &[8])?, true),
        ("bn.running_mean", ones(&[8])?, random("other", &[8]), true),
    ] {
        let scratch = Scratch::new();
        for (rank, tensor) in [first, second].into_iter().enumerate() {
            let mut part = TensorMap::new();
            part.insert(name, tensor)?;
            scratch.save(&part, &format!("m/consolidated.0{rank}.pth"));
        }
        match scratch.convert("m", "out.pt", |_| ()) {
            Ok(report) => assert!(is_whole && has_code(&report, "ranks-drifted"), "{name}"),
            Err(error) => assert!(!is_whole && error.message().contains(name), "{error}"),
        }
    }
    Ok(())
}

#[test]
fn the_numbers_of_params_json_may_be_floats_or_quoted() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), model(2, META));
    for rank in 0..4 {
        let mut part = TensorMap::new();
        for (name, tensor) in &whole {
            part.insert(name, share(name, tensor, rank, 0)?)?;
        }
        scratch.save(&part, &format!("m/consolidated.0{rank}.pth"));
    }
    let config = |params: &str| -> Result<String> {
        scratch.write("m/params.json", format!("{{{}}}", params.replace('\'', "\"")));
        scratch.convert("m", "out/", scratch.recipe("meta", &[]))?;
        Ok(fs::read_to_string(scratch.path("out/config.json"))?)
    };
    let clean = "'dim':8,'n_layers':2,'n_heads':4,'n_kv_heads':2,'norm_eps':1e-5,'max_seq_len':64";
    let floats = "'dim':8.0,'n_layers':2.0,'n_heads':4.0,'n_kv_heads':2.0,'norm_eps':1e-5,'max_seq_len':64.0";
    let quoted = "'dim':'8','n_layers':'2','n_heads':'4','n_kv_heads':'2','norm_eps':'1e-5','max_seq_len':'64'";
    assert_eq!(config(floats)?, config(clean)?);
    assert_eq!(config(quoted)?, config(clean)?);
    for (key, value) in
        [("max_seq_len", "64.5"), ("n_layers", "'two'"), ("use_scaled_rope", "'false'")]
    {
        let error = config(&format!("{clean},'{key}':{value}")).unwrap_err();
        assert!(
            error.message().contains("params.json") && error.message().contains(key),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn metas_layout_goes_to_gguf_with_the_options_of_both_recipes() -> Result<()> {
    let (scratch, whole) = (Scratch::new(), model(2, &META.replace(" 12 8", " 259 8")));
    let params = r#"{"dim":8,"n_layers":2,"n_heads":4,"n_kv_heads":2,"norm_eps":1e-5}"#;
    scratch.write("m/params.json", params);
    scratch.save(&whole, "m/consolidated.00.pth");
    scratch.write("tokenizer.model", tiktoken_of_bytes());

    scratch.convert("m", "out.gguf", |options| {
        options.with = vec![("tokenizer".into(), scratch.path("tokenizer.model"))];
        options.set = vec![("context".into(), "77".into())];
    })?;
    let file = scratch.open("out.gguf");
    assert_eq!(file.metadata().get("llama.context_length").unwrap().as_integer(), Some(77u32));
    // Meta and llama.cpp rotate the same pairs.
    assert_eq!(
        values(&file, "blk.1.attn_k.weight"),
        values(&whole, "layers.1.attention.wk.weight")
    );

    let report = scratch.convert("m", "out/", scratch.recipe("meta", &[]))?;
    assert!(says(&report, "options.with = tokenizer=") && says(&report, "options.set = context="));
    assert_eq!(scratch.json("out/config.json")["intermediate_size"], 16);
    Ok(())
}

/// A tiktoken file that has each byte, and `ab`.
fn tiktoken_of_bytes() -> String {
    let digits: Vec<char> =
        ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    let line = |byte: usize| format!("{}{}== {byte}\n", digits[byte / 4], digits[byte % 4 * 16]);
    (0..256).map(line).chain(["YWI= 256\n".to_owned()]).collect()
}
