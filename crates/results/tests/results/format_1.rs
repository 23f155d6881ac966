//! A summary as the first release stored it.

use serde_json::Value;

#[test]
fn a_summary_of_format_1_opens_whole() {
    let stored = include_bytes!("summary-format-1.json");
    let summary = gpuprof_results::json::summary(stored).unwrap();
    assert_eq!(
        serde_json::to_value(summary).unwrap(),
        serde_json::from_slice::<Value>(stored).unwrap()
    );
}
