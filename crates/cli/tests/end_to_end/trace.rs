//! `run --trace`.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::rig::{HOST, Host, Rig, Start};

fn trace(rig: &Rig) -> (Vec<Value>, bool) {
    let mut trace: Value =
        serde_json::from_slice(&std::fs::read(rig.path("trace")).unwrap()).unwrap();
    (
        serde_json::from_value(trace["traceEvents"].take()).unwrap(),
        trace["otherData"]["cut"] == true,
    )
}

fn arrows_join_the_two_ends_of_each_request(rig: &Rig) {
    let both = "sh -c 'rping -s -C 3 & until softverbs res cm_id | grep -q LISTEN; do :; done; \
                rping -c -C 3 -S 64 -a 10.99.0.1; wait'";
    rig.run_on(Host::Client, &format!("--trace trace {}", rig.setting.options), both)
        .finish()
        .success();
    let (events, is_cut) = trace(rig);
    let of_phase = |phase| events.iter().filter(move |event| event["ph"] == phase);
    let slice_at = |end: &Value| {
        of_phase("X").find(|it| it["ts"] == end["ts"] && it["tid"] == end["tid"]).unwrap()
    };
    let arrows: Vec<_> =
        of_phase("s").zip(of_phase("f")).map(|(from, to)| (slice_at(from), slice_at(to))).collect();
    let joining = |from: &str, to: &str| {
        arrows.iter().filter(|it| it.0["name"] == from && it.1["name"] == to).collect::<Vec<_>>()
    };
    assert_eq!(joining("post SEND", "place SEND").len(), 12);
    assert_eq!(joining("serve READ", "place result of READ").len(), 3);
    assert!(joining("place SEND", "poll RECV").len() >= 11);
    let writes = joining("post WRITE", "place WRITE");
    assert_eq!(writes.len(), 3);
    for (post, place) in writes {
        assert_ne!(post["pid"], place["pid"]);
        assert_eq!(
            (&post["args"]["remote_address"], &post["args"]["bytes"]),
            (&place["args"]["address"], &place["args"]["bytes"])
        );
    }
    let names: BTreeSet<_> = of_phase("X").map(|it| it["name"].as_str().unwrap()).collect();
    assert!(
        ["ESTABLISHED", "to RTS", "post RECV", "poll WRITE"].iter().all(|it| names.contains(it)),
        "{names:?}"
    );
    assert!(!is_cut);
}

in_settings! {
    [host: HOST, link_udp: LINK_UDP]
    rping => arrows_join_the_two_ends_of_each_request;
}

#[test]
fn a_long_trace_is_cut_and_says_so() {
    let rig = Rig::new(HOST);
    let line = "ibv_rc_pingpong -g 1 -s 1 -n 80000";
    let server = rig.serve(line);
    let client = rig.run_on(Host::Client, "--trace trace", &format!("{line} 10.99.0.1")).finish();
    client.success().complains("the trace is cut");
    server.finish().success();
    let text = std::fs::read_to_string(rig.path("trace")).unwrap();
    assert!(text.len() < 128 << 20 && text.contains(r#""cut":true"#));
    rig.run_on(Host::Client, "--trace /missing/trace", "true")
        .finish()
        .exits_with(125)
        .complains("cannot write the trace");
}
