// SPDX-License-Identifier: GPL-2.0

//! The settings, and the environment variables that carry them into a program and its children.

use crate::rules::Rules;
use anyhow::{bail, Context, Result};
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub const RULES: &str = "SDP_RUN_RULES";
const TIMEOUT: &str = "SDP_RUN_TIMEOUT";
const LOG: &str = "SDP_RUN_LOG";
const VERBOSE: &str = "SDP_RUN_VERBOSE";
pub const LAUNCHER: &str = "SDP_RUN_LAUNCHER";

pub fn parse_seconds(text: &str) -> Result<Duration> {
    match text.parse::<f64>() {
        Ok(seconds @ 0.001..=3600.0) => Ok(Duration::from_millis((seconds * 1e3).round() as u64)),
        _ => bail!("not a number of seconds from 0.001 to 3600"),
    }
}

#[derive(Debug)]
pub struct Settings {
    pub rules: Rules,
    /// How long an offer waits for its answer, if not as long as the kernel's setting says.
    pub timeout: Option<Duration>,
    /// An absolute path, as the program may change its directory.
    pub log: Option<PathBuf>,
    /// Whether to log on standard error.
    pub verbose: bool,
    /// The path of `sdp-run`. `None` once it has failed to start a supervisor.
    pub launcher: Option<PathBuf>,
}

impl Settings {
    /// Every variable is set, so that nothing is inherited from an outer `sdp-run`.
    pub fn environment(&self) -> [(&'static str, OsString); 5] {
        let timeout = self.timeout.map(|it| it.as_secs_f64().to_string());
        [
            (RULES, self.rules.to_string().into()),
            (TIMEOUT, timeout.unwrap_or_default().into()),
            (LOG, self.log.clone().unwrap_or_default().into()),
            (VERBOSE, if self.verbose { "1" } else { "" }.into()),
            (LAUNCHER, self.launcher.clone().unwrap_or_default().into()),
        ]
    }

    pub fn from_variables(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let given = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| given(name).map(|value| value.to_string_lossy().into_owned());
        let timeout = text(TIMEOUT).map(|it| parse_seconds(&it));
        Ok(Self {
            rules: text(RULES).unwrap_or_default().parse().context(RULES)?,
            timeout: timeout.transpose().context(TIMEOUT)?,
            log: given(LOG).map(PathBuf::from),
            verbose: given(VERBOSE).is_some(),
            launcher: given(LAUNCHER).map(PathBuf::from),
        })
    }

    pub fn from_environment() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name))
    }
}
