//! A real nginx, serving HTTPS from a gate's home.

use std::fs;
use std::process::{Child, Command};

use tokio::net::TcpStream;

use super::{Gate, eventually};

pub struct Nginx(Child);

impl Nginx {
    /// Serves the folder `site` as `a.test`, its subdomains and `localhost`, with the certificate
    /// `site-ca.pem` and the key `site.key`, which it makes. `http` and `server` add to those blocks.
    pub async fn start(gate: &Gate, port: u16, http: &str, server: &str) -> Self {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
            -subj /CN=a.test -addext subjectAltName=DNS:a.test,DNS:*.a.test,DNS:localhost \
            -addext basicConstraints=CA:FALSE -keyout site.key -out site-ca.pem";
        let mut openssl = Command::new("openssl");
        let made = openssl.args(arguments.split(' ')).current_dir(gate.path("")).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));

        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                {temporary}
                access_log off;
                {http}
                server {{
                    listen 127.0.0.1:{port} ssl;
                    ssl_certificate site-ca.pem;
                    ssl_certificate_key site.key;
                    root site;
                    {server}
                }}
            }}"
        );
        fs::write(gate.path("nginx.conf"), settings).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.arg("-p").arg(gate.path("")).args(["-c", "nginx.conf", "-e", "nginx.log"]);
        let nginx = Self(command.spawn().unwrap());
        eventually("nginx", async || TcpStream::connect(("127.0.0.1", port)).await.ok()).await;
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
