//! wget with a cookie, against real servers that refuse every request without one.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Child, Command, Stdio};

use tokio::net::TcpStream;

use crate::support::{Gate, Nginx, closed_port, eventually};

const RULES: &str = "User-agent: *\nDisallow: /private/\nDisallow: /search?\nDisallow: /*.pdf$\n";
const TOMCAT: &str = "/usr/share/tomcat10";

struct Tomcat(Child);

#[tokio::test]
#[ignore = "needs wget, Java and Debian's tomcat10-common"]
async fn tomcats_own_links_lead_past_no_rule() {
    let (port, gate) = (closed_port(), Gate::prepare(""));
    let links = r#"<% for (String url : "open private/p search?q=1 a.pdf".split(" ")) { %>
        <a href="<%= response.encodeURL("/" + url) %>">link</a><% } %>
        <a href="/open/..;/private/p">link</a>"#;
    write_site(&gate, "webapps/ROOT", ("index.jsp", links));
    let _tomcat = Tomcat::start(&gate, port).await;
    let alone = crawl_alone_and_gated(&gate, &format!("http://localhost:{port}/"));
    assert!(alone.iter().any(|path| path.starts_with("a.pdf;jsessionid")), "{alone:?}");
}

#[tokio::test]
#[ignore = "needs wget, nginx and openssl"]
async fn nginxs_reading_of_an_encoded_slash_leads_past_no_rule() {
    let (port, gate) = (closed_port(), Gate::prepare(""));
    let links = r#"<a href="/open">a</a><a href="/private/p">b</a><a href="/private%2Fp">c</a>"#;
    write_site(&gate, "site", ("index.html", links));
    let members_only = "if ($http_cookie !~ ok=1) { return 403; }";
    let _nginx = Nginx::start(&gate, port, "", members_only).await;
    crawl_alone_and_gated(&gate, &format!("https://localhost:{port}/"));
}

fn write_site(gate: &Gate, root: &str, index: (&str, &str)) {
    let pages = ["open", "private/p", "search", "a.pdf"].map(|path| (path, path));
    fs::create_dir_all(gate.path(root).join("private")).unwrap();
    for (path, text) in pages.into_iter().chain([index, ("robots.txt", RULES)]) {
        fs::write(gate.path(root).join(path), text).unwrap();
    }
}

/// Asserts that wget gets only the open page through the gate, whether or not it reads robots.txt
/// itself. Gives the names of the files that it saves alone.
fn crawl_alone_and_gated(gate: &Gate, url: &str) -> BTreeSet<String> {
    let crawl = |mut wget: Command, folder: &str, robots: &str| {
        wget.args(["-r", "-nd", "--no-cookies", "--header", "Cookie: ok=1", "-e", robots]);
        let output = wget.arg("-P").arg(gate.path(folder)).arg(url).output().unwrap();
        let saved = fs::read_dir(gate.path(folder)).unwrap_or_else(|_| panic!("{output:?}"));
        BTreeSet::from_iter(saved.map(|file| file.unwrap().file_name().into_string().unwrap()))
    };
    let without_session = |names: &BTreeSet<String>| {
        BTreeSet::from_iter(names.iter().map(|name| name.split(';').next().unwrap().to_owned()))
    };
    let mut wget = Command::new("wget");
    wget.arg("--no-proxy").arg("--ca-certificate").arg(gate.path("site-ca.pem"));
    let alone = crawl(wget, "alone", "robots=on");
    for robots in ["robots=on", "robots=off"] {
        let mut run = gate.command();
        run.args(["run", "--state-dir", &format!("state-{robots}"), "--", "wget"]);
        let mut gated = without_session(&crawl(run, robots, robots));
        assert!(gated.is_subset(&without_session(&alone)), "{gated:?} {alone:?}");
        gated.remove("robots.txt");
        assert_eq!(Vec::from_iter(gated), ["index.html", "open"], "{robots}");
    }
    alone
}

impl Tomcat {
    async fn start(gate: &Gate, port: u16) -> Self {
        let server = format!(
            r#"<Server port="-1"><Service name="s"><Connector address="127.0.0.1" port="{port}"/>
            <Engine name="e" defaultHost="localhost"><Host name="localhost" appBase="webapps">
            <Valve className="org.apache.catalina.valves.rewrite.RewriteValve"/>
            </Host></Engine></Service></Server>"#
        );
        let servlet = |name: &str, class: &str, pattern: &str| {
            format!(
                "<servlet><servlet-name>{name}</servlet-name><servlet-class>{class}</servlet-class>\
                 </servlet><servlet-mapping><servlet-name>{name}</servlet-name>\
                 <url-pattern>{pattern}</url-pattern></servlet-mapping>"
            )
        };
        let web = format!(
            "<web-app>{}{}<welcome-file-list><welcome-file>index.jsp</welcome-file>\
             </welcome-file-list></web-app>",
            servlet("default", "org.apache.catalina.servlets.DefaultServlet", "/"),
            servlet("jsp", "org.apache.jasper.servlet.JspServlet", "*.jsp"),
        );
        let members_only = "RewriteCond %{HTTP_COOKIE} !.*ok=1.*\nRewriteRule .* - [F]\n";
        fs::create_dir_all(gate.path("conf/e/localhost")).unwrap();
        for (name, text) in [
            ("server.xml", &*server),
            ("web.xml", &web),
            ("e/localhost/rewrite.config", members_only),
        ] {
            fs::write(gate.path("conf").join(name), text).unwrap();
        }
        let mut command = Command::new(format!("{TOMCAT}/bin/catalina.sh"));
        command.arg("run").env("CATALINA_HOME", TOMCAT).env("CATALINA_BASE", gate.path(""));
        let tomcat = Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("Tomcat", async || TcpStream::connect(("127.0.0.1", port)).await.ok()).await;
        tomcat
    }
}

impl Drop for Tomcat {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
