//! What a [`Hub`](crate::Hub) is told, and `huggingface_hub`'s environment variables for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tensorferry_store::Notice;

type Listener = dyn Fn(&Notice) + Send + Sync;

/// It has no `Debug`, which would show the token.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) endpoint: String,
    pub(crate) token: Option<String>,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) offline: bool,
    pub(crate) keeps_downloads: bool,
    pub(crate) backoff: Duration,
    pub(crate) timeout: Duration,
    pub(crate) cancel: Arc<AtomicBool>,
    pub(crate) listener: Option<Arc<Listener>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            endpoint: "https://huggingface.co".to_owned(),
            token: None,
            cache: None,
            offline: false,
            keeps_downloads: false,
            backoff: Duration::from_millis(500),
            timeout: Duration::from_secs(30),
            cancel: Arc::default(),
            listener: None,
        }
    }
}

impl Settings {
    pub(crate) fn notify(&self, notice: Notice) {
        if let Some(listener) = &self.listener {
            listener(&notice);
        }
    }

    pub(crate) fn from_variables(
        variable: impl Fn(&str) -> Option<OsString>,
        home: Option<&Path>,
    ) -> Self {
        let first = |names: &[&str]| {
            names.iter().filter_map(|name| variable(name)).find(|it| !it.is_empty())
        };
        let text = |names: &[&str]| Some(first(names)?.to_string_lossy().trim().to_owned());
        let flag = |names: &[&str]| {
            text(names)
                .is_some_and(|text| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase()))
        };
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(match (path.strip_prefix("~"), home) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };

        let caches = path(&["XDG_CACHE_HOME"]).or_else(|| Some(home?.join(".cache")));
        let hf_home = path(&["HF_HOME"]).or_else(|| Some(caches?.join("huggingface")));
        let saved_token = || {
            let file =
                path(&["HF_TOKEN_PATH"]).or_else(|| Some(hf_home.as_ref()?.join("token")))?;
            Some(tensorferry_store::text::decode(std::fs::read(file).ok()?).ok()?.trim().to_owned())
        };
        let token = if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            None
        } else {
            text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved_token)
        };
        let mut defaults = Self::default();
        if let Some(seconds) = text(&["HF_HUB_DOWNLOAD_TIMEOUT"])
            && let Ok(seconds) = seconds.parse::<u32>()
        {
            defaults.timeout = Duration::from_secs(seconds.max(1).into());
        }
        Self {
            endpoint: text(&["HF_ENDPOINT"]).unwrap_or(defaults.endpoint),
            token: token.filter(|token| !token.is_empty()),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
                .or_else(|| Some(hf_home?.join("hub"))),
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            ..defaults
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)], home: &Path) -> Settings {
        let variable =
            |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
        Settings::from_variables(variable, Some(home))
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let home = tempfile::tempdir().unwrap();
        let variables = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c")];
        for (skip, expected) in
            ["a", "b/hub", "c/huggingface/hub", ".cache/huggingface/hub"].iter().enumerate()
        {
            assert_eq!(
                settings(&variables[skip..], home.path()).cache,
                Some(home.path().join(expected))
            );
        }
    }

    #[test]
    fn the_variables_token_comes_before_the_saved_one() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "saved\r\n").unwrap();
        let token = |variable| settings(&[("HF_HOME", "~"), variable], home.path()).token;
        assert_eq!(token(("HF_TOKEN", "given")).as_deref(), Some("given"));
        assert_eq!(token(("HF_TOKEN", "")).as_deref(), Some("saved"));
        assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
    }

    #[test]
    fn offline_is_any_of_pythons_true_words() {
        let home = tempfile::tempdir().unwrap();
        let offline = |word| settings(&[("HF_HUB_OFFLINE", word)], home.path()).offline;
        assert_eq!(["1", "TRUE", "on", "0", ""].map(offline), [true, true, true, false, false]);
    }
}
