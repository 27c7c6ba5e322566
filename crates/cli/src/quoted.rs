//! The command as a model card shows it: fit for a shell, and without the folders of local paths.

use std::ffi::OsString;
use std::path::{Path, is_separator};

/// The command with these `arguments`, of which the first is its name. `output` need not exist yet.
pub(crate) fn command(arguments: &[OsString], output: &Path) -> String {
    let mut words = vec!["tensorferry".to_owned()];
    for argument in arguments.iter().skip(1) {
        words.push(quoted(&without_folders(&argument.to_string_lossy(), output)));
    }
    words.join(" ")
}

/// A path may be all of an argument, or come after `--flag=`, `NAME=` or `KEY=@`.
fn without_folders(argument: &str, output: &Path) -> String {
    let starts = [0].into_iter().chain(argument.match_indices(['=', '@']).map(|(at, _)| at + 1));
    for (before, value) in starts.map(|start| argument.split_at(start)) {
        let path = Path::new(value);
        if value.starts_with("http") && value.contains("://") {
            // An address may have a password, or be signed.
            let address = value.split(['?', '#']).next().unwrap_or(value);
            let (scheme, rest) = address.split_once("://").unwrap_or_default();
            let host_starts =
                rest.split('/').next().and_then(|host| host.rfind('@')).map_or(0, |at| at + 1);
            return format!("{before}{scheme}://{}", &rest[host_starts..]);
        }
        if path == output || path.is_absolute() || path.exists() {
            let name = path.file_name().map_or(".".into(), |name| name.to_string_lossy());
            let slash = if value.ends_with(is_separator) { "/" } else { "" };
            return format!("{before}{name}{slash}");
        }
    }
    argument.to_owned()
}

fn quoted(word: &str) -> String {
    let is_plain = |it: char| it.is_alphanumeric() || "-_./=:,@+".contains(it);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_names_and_loses_folders_and_secrets() {
        let arguments = [
            "/usr/bin/tensorferry",
            "convert",
            "hf://org/name",
            "private/out/",
            "--lora=/home/me/tune",
            "--meta",
            "about=@/home/me/it's.txt",
            "--imatrix",
            "https://me:secret@host/m.gguf?token=x",
            "--tensor-type",
            "*.ffn_down.*=q6_k",
        ];
        assert_eq!(
            command(&arguments.map(OsString::from), Path::new("private/out/")),
            r"tensorferry convert hf://org/name out/ --lora=tune --meta 'about=@it'\''s.txt' --imatrix https://host/m.gguf --tensor-type '*.ffn_down.*=q6_k'"
        );
    }
}
