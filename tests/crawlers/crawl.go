// Prints the pages that a page links to: go run crawl.go URL
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"regexp"
)

func main() {
	start := must(url.Parse(os.Args[1]))
	for _, link := range regexp.MustCompile(`<a href="([^"]+)"`).FindAllStringSubmatch(get(start), -1) {
		fmt.Println(get(must(start.Parse(link[1]))))
	}
}

func get(page *url.URL) string {
	response := must(http.Get(page.String()))
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body)))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
