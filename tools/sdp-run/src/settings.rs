// SPDX-License-Identifier: GPL-2.0

//! The settings, and the environment variables that carry them into a program and its children.

use crate::rules::Rules;
use anyhow::{bail, Context, Result};
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

const RULES: &str = "SDP_RUN_RULES";
const TIMEOUT: &str = "SDP_RUN_TIMEOUT";
const LOG: &str = "SDP_RUN_LOG";
const VERBOSE: &str = "SDP_RUN_VERBOSE";

pub const DEFAULT_TIMEOUT: &str = "1";

pub fn parse_seconds(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds @ 0.001..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("not a number of seconds from 0.001 to 3600"),
    }
}

#[derive(Debug)]
pub struct Settings {
    pub rules: Rules,
    /// How long a connect waits for SDP.
    pub timeout: Duration,
    /// An absolute path, as the program may change its directory.
    pub log: Option<PathBuf>,
    /// Whether to log on standard error.
    pub verbose: bool,
}

impl Settings {
    /// Every variable is set, so that nothing is inherited from an outer `sdp-run`.
    pub fn environment(&self) -> [(&'static str, OsString); 4] {
        [
            (RULES, self.rules.to_string().into()),
            (TIMEOUT, self.timeout.as_secs_f64().to_string().into()),
            (LOG, self.log.clone().unwrap_or_default().into()),
            (VERBOSE, if self.verbose { "1" } else { "" }.into()),
        ]
    }

    pub fn from_environment() -> Result<Self> {
        let given = |name| env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| given(name).map(|value| value.to_string_lossy().into_owned());
        let timeout = text(TIMEOUT).unwrap_or(DEFAULT_TIMEOUT.into());
        Ok(Self {
            rules: text(RULES).unwrap_or_default().parse().context(RULES)?,
            timeout: parse_seconds(&timeout).context(TIMEOUT)?,
            log: given(LOG).map(PathBuf::from),
            verbose: given(VERBOSE).is_some(),
        })
    }
}
