//! Which addresses the gate may dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// Whether `ip` is a public unicast address, or inside a range that the operator has opened.
pub fn is_permitted(ip: IpAddr, allow: &[IpNet]) -> bool {
    // The kernel dials an IPv4-mapped address as IPv4, so only an IPv4 range can open it.
    let ip = ip.to_canonical();
    let is_public = match ip {
        IpAddr::V4(ip) => is_public_v4(ip),
        IpAddr::V6(ip) => is_public_v6(ip),
    };
    is_public || allow.iter().any(|range| range.contains(&ip))
}

/// IANA's IPv4 Special-Purpose Address Registry, and multicast. The few entries that it calls
/// globally reachable are anycast services, which often answer from within the local network.
const SPECIAL_V4: &[Ipv4Net] = &[
    v4([0, 0, 0, 0], 8),        // this network, RFC 791
    v4([10, 0, 0, 0], 8),       // private, RFC 1918
    v4([100, 64, 0, 0], 10),    // carrier-grade NAT, RFC 6598
    v4([127, 0, 0, 0], 8),      // loopback, RFC 1122
    v4([168, 63, 129, 16], 32), // in no registry, but Azure's host agent on every Azure machine
    v4([169, 254, 0, 0], 16),   // link-local, RFC 3927
    v4([172, 16, 0, 0], 12),    // private, RFC 1918
    v4([192, 0, 0, 0], 24),     // protocol assignments, RFC 6890
    v4([192, 0, 2, 0], 24),     // documentation, RFC 5737
    v4([192, 31, 196, 0], 24),  // AS112, RFC 7535
    v4([192, 52, 193, 0], 24),  // multicast tunnels, RFC 7450
    v4([192, 88, 99, 0], 24),   // 6to4 relays, RFC 7526
    v4([192, 168, 0, 0], 16),   // private, RFC 1918
    v4([192, 175, 48, 0], 24),  // AS112, RFC 7534
    v4([198, 18, 0, 0], 15),    // benchmarking, RFC 2544
    v4([198, 51, 100, 0], 24),  // documentation, RFC 5737
    v4([203, 0, 113, 0], 24),   // documentation, RFC 5737
    v4([224, 0, 0, 0], 4),      // multicast, RFC 5771
    v4([240, 0, 0, 0], 4),      // reserved and broadcast, RFC 1112
];

/// Loopback, IPv4-compatible, unique-local, link-local, multicast and local NAT64 addresses all
/// lie outside this range (RFC 4291, section 2.4).
const GLOBAL_UNICAST: Ipv6Net = v6([0x2000, 0, 0], 3);

/// The entries of IANA's IPv6 Special-Purpose Address Registry within `GLOBAL_UNICAST`, but 6to4.
const SPECIAL_V6: &[Ipv6Net] = &[
    v6([0x2001, 0, 0], 23), // protocol assignments, Teredo among them, RFC 2928
    v6([0x2001, 0xdb8, 0], 32), // documentation, RFC 3849
    v6([0x2620, 0x4f, 0x8000], 48), // AS112, RFC 7534
    v6([0x3fff, 0, 0], 20), // documentation, RFC 9637
];

fn is_public_v4(ip: Ipv4Addr) -> bool {
    !SPECIAL_V4.iter().any(|range| range.contains(&ip))
}

fn is_public_v6(ip: Ipv6Addr) -> bool {
    let embeds_public = |high: u16, low: u16| {
        is_public_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
    };
    match ip.segments() {
        // NAT64 (RFC 6052), which is how an IPv6-only machine reaches most sites.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] => embeds_public(high, low),
        // 6to4 (RFC 3056).
        [0x2002, high, low, ..] if !embeds_public(high, low) => false,
        // ISATAP (RFC 5214), under any prefix.
        [.., 0 | 0x200, 0x5efe, high, low] if !embeds_public(high, low) => false,
        _ => GLOBAL_UNICAST.contains(&ip) && !SPECIAL_V6.iter().any(|range| range.contains(&ip)),
    }
}

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6([a, b, c]: [u16; 3], prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0), prefix)
}
