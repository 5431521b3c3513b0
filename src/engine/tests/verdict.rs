use super::reply;
use crate::engine::Verdict;

#[test]
fn a_verdict_names_the_neighbour_and_tells_a_shutdown_from_a_dead_link() {
    for (line, words) in [
        ("400 A:2 R2:2 -- shutting down", "R2 is shutting down"),
        ("400 DMZ:1 -- refused (next hop DEV)", "DMZ cannot reach DEV on port 1: refused"),
        ("401 DMZ:1 -- lost (next hop DEV)", "DMZ got no confirmation from DEV on port 1: lost"),
        ("400 DMZ:1 -- refused (twice)", "DMZ cannot reach its port 1: refused (twice)"),
    ] {
        assert_eq!(Verdict(&reply(line)).to_string(), words);
    }
}
