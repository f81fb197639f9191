// SPDX-License-Identifier: GPL-2.0

//! The outcomes as text, and the report for a bug tracker.

use super::evidence::Evidence;
use super::facts::Facts;
use super::failure::Side;
use super::parts::{Outcome, Verdict};
use crate::debugfs::Details;

const NO_DEBUGFS: &str =
    "left out, as debugfs cannot be read or lacks them: that needs root and the Rust modules";

fn words(details: &Details) -> String {
    let all = details.iter().map(|(key, value)| format!("{key}={value}"));
    all.collect::<Vec<_>>().join(" ")
}

fn evidence(side: Side, evidence: &Evidence) -> Vec<String> {
    let from = |source: &str, found: Option<Vec<String>>| match found {
        None => vec![format!("{side}'s {source} cannot be read")],
        Some(lines) => lines
            .iter()
            .map(|it| format!("{side}'s {source}: {it}"))
            .collect(),
    };
    let details = evidence
        .details
        .as_ref()
        .map(|all| all.iter().map(words).collect());
    [
        from("connection", details),
        from("kernel log", evidence.log.clone()),
    ]
    .concat()
}

pub fn outcome(outcome: &Outcome) -> String {
    let verdict = match outcome.verdict {
        Verdict::Pass => "pass",
        Verdict::Fail => "fail",
        Verdict::Unsupported => "unsupported",
    };
    let Outcome {
        part,
        seconds,
        note,
        ..
    } = outcome;
    let head = format!("{part:14}  {verdict:11}  {seconds:4.1} s  {note}");
    let mut lines = vec![head.trim_end().to_owned()];
    lines.extend(outcome.errors.iter().map(ToString::to_string));
    lines.extend(
        outcome
            .evidence
            .iter()
            .flat_map(|(side, it)| evidence(*side, it)),
    );
    lines.join("\n    ")
}

fn host(side: Side, facts: &Facts) -> String {
    let pair = |(key, value)| format!("  {key}: {value}");
    let memlock = facts
        .memlock
        .map_or("unlimited".into(), |it| it.to_string());
    let mut lines = vec![
        format!("The {side}"),
        format!("rdsctl: {}", facts.rdsctl),
        format!("kernel: {} {}", facts.kernel, facts.architecture),
        format!(
            "rds_rdma: {}",
            facts.rds_module.as_deref().unwrap_or("not loaded")
        ),
        format!(
            "sdp: {}",
            if facts.has_sdp {
                "loaded"
            } else {
                "not loaded"
            }
        ),
        format!("module versions: {}", words(&facts.versions)),
        format!("RLIMIT_MEMLOCK: {memlock}"),
    ];
    if facts.devices.is_empty() {
        lines.push("device: none was found for the address".into());
    }
    for device in &facts.devices {
        lines.push("device:".into());
        lines.extend(device.sysfs.iter().map(pair));
        let limits = device.debugfs.as_ref().map_or(NO_DEBUGFS.into(), words);
        lines.push(format!("  limits and quirks: {limits}"));
    }
    lines.push("settings:".into());
    lines.extend(facts.settings.iter().map(pair));
    lines.join("\n  ")
}

/// `facts` are the client's and the server's.
pub fn text(is_ipv6: bool, tos: u8, facts: &[Facts; 2], outcomes: &[Outcome]) -> String {
    let family = if is_ipv6 { "IPv6" } else { "IPv4" };
    let parts: Vec<_> = outcomes.iter().map(outcome).collect();
    let [client, server] = Side::BOTH.map(|side| host(side, &facts[side as usize]));
    format!(
        "rdsctl check, over {family} with type of service {tos}\n\n{}\n\n{client}\n\n{server}\n",
        parts.join("\n")
    )
}

#[cfg(test)]
mod tests {
    use super::super::device::Device;
    use super::super::failure::Failure;
    use super::super::parts::Part;
    use super::*;
    use crate::debugfs;

    #[test]
    fn a_report_has_the_raw_codes_and_says_what_it_lacks() {
        let facts = [Some("max_send_sge=32 quirks=a,b"), None].map(|line| Facts {
            devices: vec![Device {
                sysfs: [("fw_ver".into(), "2.42".into())].into(),
                debugfs: line.and_then(|it| debugfs::parse(it).pop()),
            }],
            ..Facts::default()
        });
        let failure = Failure {
            errno: Some(libc::EIO),
            status: Some(3),
            ..Failure::new("it broke")
        };
        let evidence = Evidence {
            details: None,
            log: Some(vec!["dropped: x (vendor_err 0x81)".into()]),
        };
        let failed = Outcome {
            part: Part::RdmaRead,
            verdict: Verdict::Fail,
            seconds: 1.0,
            note: String::new(),
            errors: vec![failure],
            evidence: vec![(Side::Server, evidence)],
        };
        let text = text(false, 16, &facts, &[failed]);
        for expected in [
            "rdma-read       fail",
            "(os error 5): status 3 (RDS_RDMA_DROPPED)",
            "server's connection cannot be read",
            "server's kernel log: dropped: x (vendor_err 0x81)",
            "fw_ver: 2.42",
            "limits and quirks: max_send_sge=32 quirks=a,b",
            NO_DEBUGFS,
        ] {
            assert!(text.contains(expected), "{expected} is not in {text}");
        }
    }
}
