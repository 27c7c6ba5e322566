//! Has the linker put the functions of `link-order.txt` side by side, so that a run keeps less code
//! in memory. `docs/performance.md` has the reason, and how to make the list.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

const ORDER: &str = include_str!("link-order.txt");

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=link-order.txt");
    if setting("CARGO_CFG_TARGET_OS") != "linux" || setting("PROFILE") != "release" {
        return Ok(());
    }
    let folder = setting("OUT_DIR");
    let folder = Path::new(&folder);
    let script = folder.join("order.ld");
    fs::write(&script, linker_script())?;

    let argument = format!("-T{}", script.display());
    if linker_accepts(&argument, folder)? {
        println!("cargo::rustc-link-arg-bins={argument}");
    } else {
        println!("cargo::warning=this linker cannot order functions, so a run takes more memory");
    }
    Ok(())
}

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

/// Each function is in a section that is named after it. `INSERT` keeps the linker's own layout
/// for everything else.
fn linker_script() -> String {
    let symbols = ORDER.lines().filter(|line| !line.starts_with('#'));
    // A symbol's hash changes with the compiler and the crates' versions. Without it, a name still
    // finds its function, along with every other instance of a generic one.
    let names = symbols.clone().filter_map(|symbol| Some(symbol.rsplit_once("17h")?.0));
    let mut script = String::from("SECTIONS { .text.hot : {\n");
    for start in symbols.chain(names) {
        script += &format!("*(.text.{start}* .text.unlikely.{start}*)\n");
    }
    script + "} } INSERT BEFORE .text;\n"
}

/// Links an empty program as Cargo would, since mold and gold refuse such a script.
fn linker_accepts(argument: &str, folder: &Path) -> io::Result<bool> {
    fs::write(folder.join("empty.rs"), "fn main() {}")?;
    let mut rustc = Command::new(setting("RUSTC"));
    rustc.arg(folder.join("empty.rs")).arg("--out-dir").arg(folder);
    rustc.args(["--target", &setting("TARGET"), &format!("-Clink-arg={argument}")]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(setting("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'));
    Ok(rustc.output()?.status.success())
}
