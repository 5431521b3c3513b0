//! The live map, in headless Chromium.

use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::{
    examples::example,
    support::{Lab, Process, eventually, request},
};

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

struct Browser {
    driver: SocketAddr,
    /// The start of every path, once there is a session.
    session: String,
    _process: Process,
}

impl Browser {
    fn open(lab: &Lab, url: &str) -> Self {
        let (driver, _process) =
            (lab.address(90), Process::spawn(lab.shell("exec chromedriver --port=%90")));
        eventually("the driver listens", || TcpStream::connect(driver).is_ok());
        let mut browser = Self { driver, session: "/session".into(), _process };
        // Chromium's sandbox does not start as root, and the only page is our own.
        let options = json!({ "args": ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1280,900"] });
        let created = browser.post(
            "",
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }),
        );
        browser.session += &format!("/{}", created["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": url }));
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let (status, answer) =
            request(self.driver, "POST", &format!("{}{path}", self.session), &body.to_string());
        assert_eq!(status, 200, "{answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }

    fn evaluate(&self, expression: &str) -> Value {
        let script =
            format!("const $ = (query) => document.querySelector(query); return {expression}");
        self.post("/execute/sync", json!({ "script": script, "args": [] }))
    }

    #[track_caller]
    fn wait_until(&self, expression: &str) {
        eventually(expression, || self.evaluate(&format!("Boolean({expression})")) == true);
    }

    fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.post("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>() }] }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        request(self.driver, "DELETE", &self.session, "");
    }
}

#[test]
#[ignore = "needs chromium and chromedriver; run with --ignored"]
fn the_map_shows_traffic_failures_and_paths_and_keeps_names_as_text() {
    let lab = Lab::chain(3, "nodes.A.routes = [{ to = \"O=*\", port = 0 }]");
    let (_near, far) =
        (lab.start("exec outernet up net.toml --node A --node B --admin @80"), lab.up_node("C"));
    let browser = Browser::open(&lab, &lab.fill("http://@80/"));

    let messages_out = "$('#ports tbody tr:last-child td:nth-child(5)')?.textContent";
    browser.wait_until(&format!("{messages_out} === '0'"));
    browser.evaluate("new MutationObserver(() => window.sawDot = true).observe($('.traffic'), { childList: true })");
    lab.run("echo private | outernet send C").exits(0);
    browser.wait_until(&format!("{messages_out} === '1' && window.sawDot"));

    let colour = "getComputedStyle($('line[data-a=\"B:2\"]')).stroke";
    let is_red = format!(
        "{colour}.match(/\\d+/g).every((part, index) => index === 0 ? part > 180 : part < 130)"
    );
    browser.wait_until(&format!("!{is_red}"));
    browser.wait_until("/^Cup.*same1 of 1$/.test($('#others tbody').textContent)");
    far.stop().exits(0);
    browser.wait_until("$('#others tbody').textContent.startsWith('Cdown: B cannot reach C')");
    browser.wait_until(&format!(
        "{is_red} && $('#failures').textContent.includes('connection refused')"
    ));

    let html = "O=<img src=x onerror=document.title=1><b>bold</b>";
    let _open = lab.session(0, html);
    browser.wait_until(&format!(
        "['#events', '#sessions'].every((id) => $(id).textContent.includes('{html}'))"
    ));
    assert_eq!(
        browser.evaluate(
            "[$('img, b'), document.title, document.body.textContent.includes('private')]"
        ),
        json!([null, "Outernet", false])
    );

    // With the keyboard alone: past the header's four controls to node B, then on to the question.
    browser.press(&format!("{}{ENTER}{}C", TAB.repeat(6), TAB.repeat(3)));
    browser.wait_until("$('#verdict.bad')?.textContent.startsWith('B cannot reach C on port 2') && $('#routes-title').textContent === 'Routes of B'");
    let _far = lab.up_node("C");
    browser.wait_until("$('#verdict:not(.bad, .unsure)')?.textContent === 'delivered to C'");
    let path = browser.evaluate("[...$('#path tbody').rows].map((row) => [...row.cells].map((cell) => cell.textContent).join())");
    assert_eq!(path, json!(["B,C,2,automatic", "C,C,0,own name"]));
    browser.wait_until("performance.getEntriesByType('resource').every(({ name }) => name.startsWith(location.origin))");
}

#[test]
#[ignore = "needs chromium and chromedriver; run with --ignored"]
fn the_map_tells_paths_loops_and_nodes_apart_and_fits_any_screen() {
    let name = |node: usize| format!("N{}", node % 30);
    let links: String =
        (0..30).map(|node| format!("['{}:1', '{}:2'],", name(node), name(node + 1))).collect();
    let nodes: String = (0..30)
        .map(|node| format!("nodes.{}.address = '127.0.0.{}:%0'\n", name(node), node + 1))
        .collect();
    let loops = "nodes.N0.routes = [{ to = 'LOST', port = 1 }]\nnodes.N1.routes = [{ to = 'LOST', port = 2 }]";
    let lab = Lab::with(&format!(
        "faults = [{{ link = 'N3:1', delay = '1ms' }}]\nlinks = [{links}]\n{nodes}{loops}"
    ));
    let here: String = (0..28).map(|node| format!(" --node {}", name(node))).collect();
    let _nodes =
        (lab.start(&format!("exec outernet up net.toml --admin @80{here}")), lab.up_node("N29"));
    let browser = Browser::open(&lab, &lab.fill("http://@80/"));
    let names = |kind: &str| {
        format!(
            "[...document.querySelectorAll('#map {kind}')].map((found) => found.dataset.name ?? found.dataset.a).join()"
        )
    };
    browser.wait_until(&format!(
        "{} === 'N28' && {} === 'N28,N29' && {} === 'N3:1'",
        names(".dead"),
        names(".elsewhere"),
        names(".faulty")
    ));

    for (to, arrows, end) in [
        ("LOST", "'#map .hop.loop').length === 2", "loop"),
        ("X", "'#map .hop').length === 0", "stops"),
        ("N9", "'#map .hop').length === 9", "arrives"),
    ] {
        browser.evaluate("$('#destination').value = '', $('#destination').focus()");
        browser.press(to);
        browser.wait_until(&format!("document.querySelectorAll({arrows} && $('#map .end.{end}')"));
    }
    for (width, height) in [(1280, 720), (390, 844)] {
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        browser.post(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen }),
        );
        browser.wait_until(&format!("innerWidth === {width}"));
        let fits = "[document.documentElement.scrollWidth <= innerWidth, $('#path').getBoundingClientRect().bottom + scrollY < innerHeight]";
        assert_eq!(browser.evaluate(fits), json!([true, true]), "{width}");
    }
}

#[test]
#[ignore = "needs chromium and chromedriver; run with --ignored"]
fn the_map_redraws_a_path_round_a_relay_in_another_process() {
    let lab = example("relays");
    let list = "[nodes.HQ]\nroutes = [{ to = 'edge-01', port = [1, 2] }]";
    lab.write("net.toml", lab.read("net.toml").replace("[nodes.HQ]", list));
    let relay = lab.up_node("R1");
    let _rest =
        lab.start("exec outernet up net.toml --node HQ --node R2 --node edge-01 --admin @80");
    let browser = Browser::open(&lab, &lab.fill("http://@80/"));
    browser.wait_until("$('#routes tbody tr')?.textContent.startsWith('edge-011,\u{a0}2R1, R2')");
    browser.evaluate("$('#destination').focus()");
    browser.press("edge-01");
    // R1 runs elsewhere, so the first path is green only once it has reported.
    let is_green_by = |ports| {
        browser.wait_until(&format!(
            "$('#verdict:not(.bad, .unsure)')?.textContent === 'delivered to edge-01' && \
             [...document.querySelectorAll('.chosen')].map((link) => link.dataset.a).join() === '{ports}'"
        ));
    };
    is_green_by("HQ:1,R1:2");
    relay.stop().exits(0);
    is_green_by("HQ:2,R2:2");
}

#[test]
#[ignore = "needs chromium and chromedriver; run with --ignored"]
fn the_map_fits_a_hundred_nodes_into_its_window_and_pans_and_zooms() {
    let links: String = (1..100)
        .map(|node| format!("['N{}:{}', 'N{node}:1'],", (node - 1) / 3, 2 + node % 3))
        .collect();
    let nodes: String = (0..100)
        .map(|node| format!("nodes.N{node}.address = '127.0.0.{}:%0'\n", node + 1))
        .collect();
    let lab = Lab::with(&format!("links = [{links}]\n{nodes}"));
    let _node = lab.start("exec outernet up net.toml --node N0 --admin @80");
    let browser = Browser::open(&lab, &lab.fill("http://@80/"));
    let in_view = "[...document.querySelectorAll('#map .node')].map((node) => node.getBoundingClientRect()).filter((box) => {
        const map = $('#map').getBoundingClientRect();
        return box.left >= map.left && box.right <= map.right && box.top >= map.top && box.bottom <= Math.min(map.bottom, innerHeight);
    }).length";
    browser.wait_until(&format!("{in_view} === 100"));
    let zoom = |level: u8| {
        browser.evaluate(&format!(
            "$('#zoom').value = {level}, $('#zoom').dispatchEvent(new Event('input'))"
        ))
    };
    zoom(2);
    browser.wait_until(&format!("{in_view} < 80"));
    let left = || browser.evaluate("$('#map svg').viewBox.baseVal.x").as_f64().unwrap();
    let before = left();
    let drag = json!([
        { "type": "pointerMove", "x": 400, "y": 300 }, { "type": "pointerDown", "button": 0 },
        { "type": "pointerMove", "x": 300, "y": 300 }, { "type": "pointerUp", "button": 0 },
    ]);
    browser.post(
        "/actions",
        json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": drag }] }),
    );
    assert!(left() > before);
    zoom(0);
    browser.wait_until(&format!("{in_view} === 100"));
}
