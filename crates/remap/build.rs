//! Lists the files under `recipes/`, so that adding a built-in recipe is adding a file.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

#[allow(clippy::print_stdout, reason = "that is how a build script talks to cargo")]
fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=recipes");
    let mut paths = BTreeMap::new();
    for folder in fs::read_dir("recipes")? {
        let folder = folder?.file_name().to_string_lossy().into_owned();
        // A file manager may leave files of its own among the folders.
        for file in fs::read_dir(format!("recipes/{folder}")).into_iter().flatten() {
            let file = file?.file_name().to_string_lossy().into_owned();
            let Some(name) = file.strip_suffix(".toml") else { continue };
            if paths.insert(name.to_owned(), format!("/recipes/{folder}/{file}")).is_some() {
                return Err(format!("two recipes are called {name}").into());
            }
        }
    }

    let mut list = String::from("&[\n");
    for (name, path) in paths {
        let text = format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?}))");
        list += &format!("({name:?}, {text}),\n");
    }
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("catalog.rs"), list + "]")?;
    Ok(())
}
