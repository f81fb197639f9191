// SPDX-License-Identifier: GPL-2.0

//! The metrics of `rdsctl stats --prometheus`. `docs/monitoring.md` lists them.

use super::help;
use super::lanes::{Key, Lanes};
use crate::netlink::rds::{Connection, Usage};
use crate::sdp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{prometheus_text, DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use std::collections::BTreeMap;
use std::fmt;

/// All but the kernel's counters.
#[derive(Debug, Default)]
pub struct Host {
    /// As [`crate::status::module`] gives it.
    pub module: Option<&'static str>,
    pub build: Option<String>,
    pub lanes: Lanes,
    pub rds_limits: Vec<Usage>,
    pub sdp_limits: Vec<Usage>,
    /// Since the Unix epoch.
    pub now_ms: u64,
}

type Labels = Vec<(&'static str, String)>;

/// The name after `rds_connection_`, the type, the help and the value.
type Column<T> = (&'static str, MetricType, &'static str, fn(&Connection) -> T);

#[rustfmt::skip]
const NUMBERS: [Column<u64>; 13] = [
    ("drops", Counter, "Drops of the connection while it was up", Connection::drops),
    ("failed_attempts", Counter, "Attempts that did not connect", Connection::failed_attempts),
    ("sent_messages", Counter, "Messages sent, with retransmissions", |it| it.sent.messages),
    ("sent_bytes", Counter, "Payload sent, without RDMA operations", |it| it.sent.bytes),
    ("received_messages", Counter, "Messages received", |it| it.received.messages),
    ("received_bytes", Counter, "Payload received, without RDMA operations", |it| it.received.bytes),
    ("queued_messages", Gauge, "Messages that have yet to be sent", |it| it.queued),
    ("unacked_messages", Gauge, "Messages sent and not acknowledged", |it| it.unacked),
    ("send_ring_used", Gauge, "Entries of the send ring in use", |it| it.send_ring.used),
    ("send_ring_size", Gauge, "Entries of the send ring", |it| it.send_ring.size),
    ("recv_ring_posted", Gauge, "Buffers posted to the receive ring", |it| it.recv_ring.used),
    ("recv_ring_size", Gauge, "Entries of the receive ring", |it| it.recv_ring.size),
    ("recv_memory_bytes", Gauge, "Receive memory that the connection holds", |it| it.memory),
];

/// The encoder adds `_total` to the name of a counter.
#[derive(Debug)]
struct Family {
    name: String,
    kind: MetricType,
    help: String,
    series: Vec<(Labels, u64)>,
}

#[derive(Debug, Default)]
struct Families(Vec<Family>);

impl Families {
    fn add(
        &mut self,
        name: &str,
        kind: MetricType,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        self.0.push(Family {
            name: name.into(),
            kind,
            help: format!("{help}."),
            series: series.into_iter().collect(),
        });
    }

    fn add_counters(&mut self, counters: &BTreeMap<String, u64>) {
        for (counter, &value) in counters {
            let name = if counter.starts_with(sdp::PREFIX) {
                counter.clone()
            } else {
                format!("rds_{counter}")
            };
            self.add(&name, Counter, &help::of(counter), [(Labels::new(), value)]);
        }
    }

    fn add_module(&mut self, host: &Host) {
        let mut labels = vec![("module", host.module.unwrap_or("none").to_owned())];
        // The RDMA layer can be loaded for SDP beside the C module.
        let build = host.build.clone().filter(|_| host.module == Some("rust"));
        labels.extend(build.map(|it| ("build", it)));
        let help = "Which rds_rdma is loaded: rust, c, unknown or none";
        self.add("rds_module_info", Gauge, help, [(labels, 1)]);
    }

    fn add_limits(&mut self, protocol: &str, limits: &[Usage]) {
        let series = |value: fn(&Usage) -> u64| {
            limits.iter().map(move |it| {
                let mut labels = vec![("limit", it.name.clone())];
                labels.extend(it.device.clone().map(|device| ("device", device)));
                (labels, value(it))
            })
        };
        let name = format!("{protocol}_limit_used");
        let help = "How much of a limit or pool is in use. Memory is in bytes";
        self.add(&name, Gauge, help, series(|it| it.used));
        let name = format!("{protocol}_limit_size");
        let help = "The size of a limit or pool. Memory is in bytes";
        self.add(&name, Gauge, help, series(|it| it.limit));
    }

    fn add_states(&mut self, lanes: &Lanes) {
        let series = lanes.iter().map(|(key, it)| (labels(key), it.up.into()));
        let help = "Whether the connection is up";
        self.add("rds_connection_up", Gauge, help, series);

        let series = lanes
            .iter()
            .map(|(key, it)| (labels(key), it.waiting.into()));
        let help = "Whether a program's message is queued or unacknowledged";
        self.add("rds_connection_waiting", Gauge, help, series);
    }

    fn add_details(&mut self, lanes: &Lanes, now_ms: u64) {
        let all = || {
            lanes
                .iter()
                .filter_map(|(key, it)| Some((key, it.details.as_ref()?)))
        };

        let since = |it: &Connection| now_ms.saturating_sub(it.state_age_ms) / 1000;
        let series = all().map(|(key, it)| (labels(key), since(it)));
        let name = "rds_connection_state_change_timestamp_seconds";
        let help = "When the connection last came up or went down, or was created";
        self.add(name, Gauge, help, series);

        // As a label of every series, the device would restart them all at each drop.
        let series = all()
            .filter_map(|(key, it)| Some((labels_with(key, "device", it.device.as_ref()?), 1)));
        let help = "The RDMA device of the connection, while it has a QP";
        self.add("rds_connection_info", Gauge, help, series);

        for (name, kind, help, value) in NUMBERS {
            let series = all().map(|(key, it)| (labels(key), value(it)));
            self.add(&format!("rds_connection_{name}"), kind, help, series);
        }

        let series = all().flat_map(|(key, it)| by_reason(key, &it.drops_by_reason));
        let help = "Drops of the connection while it was up, by reason";
        self.add("rds_connection_drops_by_reason", Counter, help, series);

        let series = all().flat_map(|(key, it)| by_reason(key, &it.failed_attempts_by_reason));
        let name = "rds_connection_failed_attempts_by_reason";
        let help = "Attempts that did not connect, by reason";
        self.add(name, Counter, help, series);
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for it in self.0.iter().filter(|it| !it.series.is_empty()) {
            let mut family = encoder.encode_descriptor(&it.name, &it.help, None, it.kind)?;
            for (labels, value) in &it.series {
                let series = family.encode_family(labels)?;
                match it.kind {
                    Counter => ConstCounter::new(*value).encode(series)?,
                    // The encoder's gauges are signed, and a limit can be set to any size.
                    _ => {
                        ConstGauge::new(i64::try_from(*value).unwrap_or(i64::MAX)).encode(series)?
                    }
                }
            }
        }
        Ok(())
    }
}

fn labels(key: &Key) -> Labels {
    let mut labels = vec![
        ("local", key.local.to_string()),
        ("remote", key.remote.to_string()),
    ];
    labels.extend(key.tos.map(|tos| ("tos", tos.to_string())));
    if key.scope != 0 {
        labels.push(("scope", key.scope.to_string()));
    }
    if key.passive {
        labels.push(("passive", "true".into()));
    }
    labels
}

fn labels_with(key: &Key, name: &'static str, value: &str) -> Labels {
    let mut labels = labels(key);
    labels.push((name, value.into()));
    labels
}

fn by_reason<'a>(
    key: &'a Key,
    counts: &'a BTreeMap<String, u64>,
) -> impl Iterator<Item = (Labels, u64)> + 'a {
    counts
        .iter()
        .map(|(reason, &count)| (labels_with(key, "reason", reason), count))
}

pub fn render(counters: &BTreeMap<String, u64>, host: Option<&Host>) -> Result<String, fmt::Error> {
    let mut families = Families::default();
    families.add_counters(counters);
    if let Some(host) = host {
        families.add_module(host);
        families.add_limits("rds", &host.rds_limits);
        families.add_limits("sdp", &host.sdp_limits);
        families.add_states(&host.lanes);
        families.add_details(&host.lanes, host.now_ms);
    }
    let mut registry = Registry::default();
    registry.register_collector(Box::new(families));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::rds::{Ring, State, Traffic};
    use crate::stats::lanes;

    fn samples(host: &Host) -> Vec<String> {
        let text = render(&BTreeMap::new(), Some(host)).unwrap();
        let samples = text.lines().filter(|line| !line.starts_with('#'));
        samples.map(String::from).collect()
    }

    fn host_with(connections: Vec<Connection>) -> Host {
        Host {
            lanes: lanes::from_module(connections),
            now_ms: 1_000_000,
            ..Host::default()
        }
    }

    #[test]
    fn a_counter_has_its_prefix_help_and_type() {
        let counters = [("recv_ping".into(), u64::MAX), ("sdp_moves".into(), 1)];
        let expected = "\
            # HELP rds_recv_ping_total Pings received.\n\
            # TYPE rds_recv_ping_total counter\n\
            rds_recv_ping_total 18446744073709551615\n\
            # HELP sdp_moves_total Moves of a TCP connection to RDMA.\n\
            # TYPE sdp_moves_total counter\n\
            sdp_moves_total 1\n";
        assert_eq!(render(&counters.into(), None).unwrap(), expected);
    }

    #[test]
    fn each_number_of_a_connection_goes_to_its_own_metric() {
        let traffic = |messages, bytes| Traffic { messages, bytes };
        let connection = Connection {
            state: State::Up,
            state_age_ms: 60_000,
            device: Some("rxe0".into()),
            drops_by_reason: [("reset".into(), 1), ("stalled".into(), 2)].into(),
            failed_attempts_by_reason: [("rejected".into(), 4)].into(),
            sent: traffic(5, 6),
            received: traffic(7, 8),
            queued: 9,
            unacked: 10,
            send_ring: Ring { used: 11, size: 12 },
            recv_ring: Ring { used: 13, size: 14 },
            memory: 15,
            ..Connection::sample("192.0.2.1", "192.0.2.2", 4)
        };
        let key = r#"local="192.0.2.1",remote="192.0.2.2",tos="4""#;
        let found: Vec<_> = samples(&host_with(vec![connection]))
            .iter()
            .filter_map(|line| Some(line.strip_prefix("rds_connection_")?.replace(key, "*")))
            .collect();
        let expected = [
            "up{*} 1",
            "waiting{*} 0",
            "state_change_timestamp_seconds{*} 940",
            r#"info{*,device="rxe0"} 1"#,
            "drops_total{*} 3",
            "failed_attempts_total{*} 4",
            "sent_messages_total{*} 5",
            "sent_bytes_total{*} 6",
            "received_messages_total{*} 7",
            "received_bytes_total{*} 8",
            "queued_messages{*} 9",
            "unacked_messages{*} 10",
            "send_ring_used{*} 11",
            "send_ring_size{*} 12",
            "recv_ring_posted{*} 13",
            "recv_ring_size{*} 14",
            "recv_memory_bytes{*} 15",
            r#"drops_by_reason_total{*,reason="reset"} 1"#,
            r#"drops_by_reason_total{*,reason="stalled"} 2"#,
            r#"failed_attempts_by_reason_total{*,reason="rejected"} 4"#,
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn connections_between_the_same_addresses_have_series_of_their_own() {
        let alike = [(2, false), (2, true), (3, false)].map(|(scope, passive)| Connection {
            scope,
            passive,
            ..Connection::sample("fe80::1", "fe80::1", 0)
        });
        let start = r#"rds_connection_up{local="fe80::1",remote="fe80::1",tos="0","#;
        let samples = samples(&host_with(alike.into()));
        let found = samples.iter().filter_map(|line| line.strip_prefix(start));
        let expected = [
            r#"scope="2"} 0"#,
            r#"scope="2",passive="true"} 0"#,
            r#"scope="3"} 0"#,
        ];
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_devices_name_stays_text_and_any_limit_can_be_shown() {
        let host = Host {
            module: Some("c"),
            build: Some("of the layer".into()),
            rds_limits: vec![Usage {
                name: "mr_1m_pool".into(),
                device: Some("a\"} 1\nb\\".into()),
                used: 3,
                limit: u64::MAX,
            }],
            ..Host::default()
        };
        let expected = [
            r#"rds_module_info{module="c"} 1"#,
            r#"rds_limit_used{limit="mr_1m_pool",device="a\"} 1\nb\\"} 3"#,
            r#"rds_limit_size{limit="mr_1m_pool",device="a\"} 1\nb\\"} 9223372036854775807"#,
        ];
        assert_eq!(samples(&host), expected);
    }
}
