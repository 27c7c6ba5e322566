//! Talking to the server: one request at a time, and what to do when it fails.
//!
//! A [`Client`] makes single attempts, each of which gives an answer or a [`Fault`]. Its
//! [`Retrier`] repeats them while the fault may pass. A [`Download`] uses both to bring a range of
//! a [`HostedFile`]. Which ranges to ask for, and when, is up to [`crate::fetch`].

mod client;
mod download;
mod fault;
mod proxy;
mod resolver;
mod retry;
pub(crate) mod url;

pub(crate) use client::Client;
pub(crate) use download::{Download, HostedFile};
pub(crate) use fault::Fault;
pub(crate) use retry::{POLL, Retrier};

type Response = ureq::http::Response<ureq::Body>;

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
