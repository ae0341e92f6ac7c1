use std::collections::VecDeque;

use agsh_api::proto::{CallStarted, ModelCall};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::marks;

#[derive(Clone, Debug)]
enum Step {
    Start,
    /// Ends the oldest open call, as a call of this verb on this target. The flag is the result's `set` field.
    End(&'static str, u8, bool),
    Model(u8),
    Checkpoint,
}

fn step() -> impl Strategy<Value = Step> {
    let verb = prop::sample::select(vec!["report", "set_cwd", "set_env"]);
    prop_oneof![
        3 => Just(Step::Start),
        3 => (verb, 0..2u8, any::<bool>()).prop_map(|(verb, target, set)| Step::End(verb, target, set)),
        1 => any::<u8>().prop_map(Step::Model),
        1 => Just(Step::Checkpoint),
    ]
}

async fn check(steps: Vec<Step>) {
    let directory = tempfile::tempdir().unwrap();
    let log = Log::open(&directory.path().join("log.sqlite")).unwrap();
    let mut open = VecDeque::new();
    let mut started = 0;
    let mut tokens = 0;
    for step in steps {
        let kind = match step {
            Step::Start => {
                started += 1;
                open.push_back(started);
                Kind::CallStarted(CallStarted { call_id: started, ..CallStarted::default() })
            }
            Step::End(verb, target, set) => {
                let Some(call_id) = open.pop_front() else { continue };
                let verb = verb.into();
                let target = target.to_string();
                let result = format!(r#"{{"set":{set}}}"#);
                Kind::CallEnded(CallEnded {
                    call_id,
                    verb,
                    target,
                    result,
                    outcome: "ok".into(),
                    ..CallEnded::default()
                })
            }
            Step::Model(count) => {
                tokens += u64::from(count);
                Kind::ModelCall(ModelCall { input_tokens: count.into(), ..ModelCall::default() })
            }
            Step::Checkpoint => {
                log.append_with(Vec::new(), Summary::read(&log, "r").unwrap().checkpoint()).await.unwrap();
                continue;
            }
        };
        log.append(vec![Event { run_id: "r".into(), kind: Some(kind), ..Event::default() }]).await.unwrap();
    }
    let summary = Summary::read(&log, "r").unwrap();
    assert_eq!((summary.totals.calls + summary.kept.len() as u64, summary.totals.tokens), (started, tokens));

    log.append_with(Vec::new(), vec![(marks::of_run("r", ""), None)]).await.unwrap();
    let from_the_start = Summary::read(&log, "r").unwrap();
    assert_eq!((summary.totals, summary.kept), (from_the_start.totals, from_the_start.kept));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn checkpoints_change_no_summary_and_each_call_counts_once(steps in prop::collection::vec(step(), 0..80)) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(check(steps));
    }
}
