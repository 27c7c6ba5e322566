//! Ollama's folder. The interop tests hold its prompts to transformers'.

use std::fs;

use tensorferry::targets::Ollama;
use tensorferry::{ConvertOptions, Report, Result};

use crate::Scratch;
use crate::diffusion::assert_refused;

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
    {{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}";

fn with_template(template: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("samples/tiny-llama", "chat");
    scratch.write("chat/chat_template.jinja", template);
    scratch
}

fn to_ollama(
    scratch: &Scratch,
    [input, output]: [&str; 2],
    edit: impl FnOnce(&mut ConvertOptions),
) -> Result<Report> {
    scratch.convert(input, output, |options| {
        options.target = Some(&Ollama);
        edit(options);
    })
}

/// The folder's Modelfile, as the file that it names and its other lines.
fn modelfile(scratch: &Scratch, folder: &str) -> (String, String) {
    let text = fs::read_to_string(scratch.path(&format!("{folder}/Modelfile"))).unwrap();
    let (file, rest) = text.split_once("FROM ").unwrap().1.split_once('\n').unwrap();
    (format!("{folder}/{}", file.trim_matches('"')), rest.to_owned())
}

#[test]
fn the_folder_has_llama_cpps_file_and_the_same_modelfile_from_either_source() {
    let scratch = with_template(TEMPLATE);
    scratch.write("chat/generation_config.json", r#"{"do_sample": true, "temperature": 0.5}"#);
    scratch.convert("chat", "plain.gguf", |_| {}).unwrap();
    to_ollama(&scratch, ["chat", "direct/"], |_| {}).unwrap();
    to_ollama(&scratch, ["plain.gguf", "later/"], |_| {}).unwrap();

    let (file, lines) = modelfile(&scratch, "direct");
    assert_eq!(scratch.list("direct").len(), 2);
    assert!(
        fs::read(scratch.path(&file)).unwrap() == fs::read(scratch.path("plain.gguf")).unwrap()
    );
    for line in ["[assistant]", "PARAMETER stop \"</s>\"", "PARAMETER temperature 0.5"] {
        assert!(lines.contains(line), "{lines}");
    }
    assert_eq!(modelfile(&scratch, "later").1, lines);
}

#[test]
fn what_a_modelfile_cannot_say_is_refused() {
    let scratch = with_template(TEMPLATE);
    let several = |options: &mut ConvertOptions| options.dtype = Some("f16,q8_0".into());
    assert_refused(to_ollama(&scratch, ["chat", "out/"], several), &["one model"]);
    assert_refused(to_ollama(&scratch, ["chat", "out.gguf"], |_| {}), &["folder"]);
    assert_eq!(scratch.list(""), ["chat"]);

    let numbered = with_template(&TEMPLATE.replace("m.role", "loop.index"));
    assert_refused(to_ollama(&numbered, ["chat", "out/"], |_| {}), &["allow_inexact"]);
}
