//! Pop and priorities, on `rktmq dev`.

use rustix::process::Signal;

use crate::support::{dev, rktmq};

#[test]
fn a_group_that_pops_gets_the_highest_priority_first() {
    let (_dev, address) = dev();
    let command = |words: &str| rktmq(&format!("{words} --namesrv {address}"));
    command("topic create -t mail --priorities 3").run().exits(0);
    command("send -t mail").feed("plain\n").exits(0);
    command("send -t mail --priority 0").feed("low\n").exits(0);
    let rows = "{\"body\":\"middle\"}\n{\"body\":\"high\",\"priority\":2}\n";
    command("send -t mail --priority 1 --input jsonl").feed(rows).exits(0);
    command("send -t mail --priority 1 --order-key k").feed("x\n").exits(1).says("order key");

    let printed =
        command("consume -t mail -g mailer --pop --count 4 -o body").run().exits(0).stdout;
    let bodies = Vec::from_iter(printed.lines().filter(|body| *body != "plain"));
    assert_eq!(bodies, ["high", "middle", "low"]);
}

#[test]
fn the_commands_for_groups_know_one_that_pops() {
    let (_dev, address) = dev();
    let command = |words: &str| rktmq(&format!("{words} --namesrv {address}"));
    command("send -t mail").feed("hello\n").exits(0);
    let mut member = command("consume -t mail -g mailer --pop -o json").spawn();
    assert_eq!(member.row()["body"], "hello");

    assert_eq!(command("group members -g mailer -o json").run().exits(0).rows()[0]["pops"], true);
    command("group lag -g mailer").run().exits(0).says("total lag: 0").says("the group pops");
    command("consume -t mail -g mailer").run().exits(1).says("pops, and this one would pull");
    command("group redrive -g mailer --pop-retries --yes").run().exits(1).says("by themselves");
    member.signal(Signal::INT);
    member.wait().exits(0);
}
